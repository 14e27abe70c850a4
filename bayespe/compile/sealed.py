"""Makes a compiled function call its own copies of all that it links in.

Numba links them weakly, so a process that has just compiled them runs those earlier copies, and one that loads the
cache runs the linked ones. Each was optimised apart, and adds in another order. NUTS would turn the last digits in
which they differ into other draws for the same seed.
"""

from typing import Any
from uuid import uuid4

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _SealedLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        # LLVM alters how an internal function is called. Under its old name, later code would link to it and crash.
        own = uuid4().hex
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr":
                function.linkage, function.name = "internal", f"{function.name}.{own}"
        super()._optimize_final_module()


class SealedCompiler(Compiler):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.state.library = _SealedLibrary(self.state.targetctx.codegen(), "density")
        self.state.library.enable_object_caching()
