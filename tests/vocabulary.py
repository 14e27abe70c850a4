"""Every distribution and Gaussian process of PyMC's, each declared as a user would.

An entry takes a name, a positive scalar ``s`` and PyMC's keywords. As a prior it gets a number for ``s``; as a
likelihood it gets a free variable, and observes draws of itself.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt

PATH = np.eye(4, k=1, dtype=int) + np.eye(4, k=-1, dtype=int)
COV = np.array([[1.0, 0.4], [0.4, 2.0]])
X = np.linspace(0, 3, 6)[:, None]
GRID = [np.array([[0.0], [1.0]]), np.array([[0.0], [0.7], [2.0]])]


def start():
    return pm.Normal.dist(0, 1)


def pair():
    return pm.MvNormal.dist(np.zeros(2), np.eye(2))


def share(s):
    return s / (1 + s)


def three(s):
    return pt.stack([s, 1, 2]) / (s + 3)


def logistic_logp(value, mu):
    return -(value - mu) - 2 * pt.softplus(-(value - mu))


def logistic_draws(mu, rng=None, size=None):
    return rng.logistic(mu, size=size)


DISTRIBUTIONS = {
    "AR": lambda n, s, **k: pm.AR(n, [0.5], sigma=s, init_dist=start(), steps=4, **k),
    "AsymmetricLaplace": lambda n, s, **k: pm.AsymmetricLaplace(n, kappa=s, mu=0.5, b=2, **k),
    "Bernoulli": lambda n, s, **k: pm.Bernoulli(n, logit_p=s - 1, **k),
    "Beta": lambda n, s, **k: pm.Beta(n, 2 * s, 3, **k),
    "BetaBinomial": lambda n, s, **k: pm.BetaBinomial(n, alpha=s, beta=2, n=10, **k),
    "Binomial": lambda n, s, **k: pm.Binomial(n, 10, share(s), **k),
    "CAR": lambda n, s, **k: pm.CAR(n, np.zeros(4), PATH, 0.7, s, **k),
    "Categorical": lambda n, s, **k: pm.Categorical(n, logit_p=pt.stack([0, s, -s]), **k),
    "Cauchy": lambda n, s, **k: pm.Cauchy(n, 1, s, **k),
    "Censored": lambda n, s, **k: pm.Censored(n, pm.Normal.dist(s, 1), lower=0.5, upper=2.5, **k),
    "ChiSquared": lambda n, s, **k: pm.ChiSquared(n, 3 * s, **k),
    "CustomDist": lambda n, s, **k: pm.CustomDist(n, s, dist=lambda s, size: pm.Gumbel.dist(0, 1, size=size) * s, **k),
    "DensityDist": lambda n, s, **k: pm.DensityDist(n, s, logp=logistic_logp, random=logistic_draws, **k),
    "DiracDelta": lambda n, s, **k: pm.DiracDelta(n, 3, **k),
    "Dirichlet": lambda n, s, **k: pm.Dirichlet(n, 8 * three(s), **k),
    "DirichletMultinomial": lambda n, s, **k: pm.DirichletMultinomial(n, 10, 6 * three(s), **k),
    "DiscreteUniform": lambda n, s, **k: pm.DiscreteUniform(n, -2, pt.ceil(3 * s), **k),
    "DiscreteWeibull": lambda n, s, **k: pm.DiscreteWeibull(n, 0.8, s, **k),
    "EulerMaruyama": lambda n, s, **k: pm.EulerMaruyama(
        n, 0.5, lambda x, s: (-x, s), (s,), init_dist=start(), steps=4, **k
    ),
    "ExGaussian": lambda n, s, **k: pm.ExGaussian(n, 0, 1, nu=s, **k),
    "Exponential": lambda n, s, **k: pm.Exponential(n, s, **k),
    "Flat": lambda n, s, **k: pm.Flat(n, **k),
    "GARCH11": lambda n, s, **k: pm.GARCH11(n, s, 0.2, 0.3, 1, steps=4, **k),
    "Gamma": lambda n, s, **k: pm.Gamma(n, mu=s, sigma=0.7, **k),
    "GaussianRandomWalk": lambda n, s, **k: pm.GaussianRandomWalk(n, 0.1, s, init_dist=start(), steps=4, **k),
    "Geometric": lambda n, s, **k: pm.Geometric(n, share(s), **k),
    "Gumbel": lambda n, s, **k: pm.Gumbel(n, 1, s, **k),
    "HalfCauchy": lambda n, s, **k: pm.HalfCauchy(n, s, **k),
    "HalfFlat": lambda n, s, **k: pm.HalfFlat(n, **k),
    "HalfNormal": lambda n, s, **k: pm.HalfNormal(n, tau=s, **k),
    "HalfStudentT": lambda n, s, **k: pm.HalfStudentT(n, nu=4, sigma=s, **k),
    "HurdleGamma": lambda n, s, **k: pm.HurdleGamma(n, 0.7, alpha=2, beta=s, **k),
    "HurdleLogNormal": lambda n, s, **k: pm.HurdleLogNormal(n, share(s), mu=0, sigma=s, **k),
    "HurdleNegativeBinomial": lambda n, s, **k: pm.HurdleNegativeBinomial(n, 0.7, mu=2 * s, alpha=3, **k),
    "HurdlePoisson": lambda n, s, **k: pm.HurdlePoisson(n, 0.7, 2 * s, **k),
    "HyperGeometric": lambda n, s, **k: pm.HyperGeometric(n, 30, pt.ceil(20 * share(s)).astype(int), 8, **k),
    "ICAR": lambda n, s, **k: pm.ICAR(n, PATH, sigma=s, zero_sum_stdev=0.1, **k),
    "Interpolated": lambda n, s, **k: pm.Interpolated(n, np.array([-1, 0, 1, 4.0]), np.array([0, 2, 1, 0.0]), **k),
    "InverseGamma": lambda n, s, **k: pm.InverseGamma(n, 4, s, **k),
    "KroneckerNormal": lambda n, s, **k: pm.KroneckerNormal(n, np.zeros(4), covs=[s * COV, COV], sigma=0.5, **k),
    "Kumaraswamy": lambda n, s, **k: pm.Kumaraswamy(n, 2 * s, 3, **k),
    "LKJCholeskyCov": lambda n, s, **k: pm.LKJCholeskyCov(n, n=2, eta=2, sd_dist=pm.Gamma.dist(4, 4, shape=2), **k)[0],
    "LKJCorr": lambda n, s, **k: pm.LKJCorr(n, n=3, eta=2, **k),
    "Laplace": lambda n, s, **k: pm.Laplace(n, s, s, **k),
    "LogNormal": lambda n, s, **k: pm.LogNormal(n, 0, s / 2, **k),
    "Logistic": lambda n, s, **k: pm.Logistic(n, 1, s, **k),
    "LogitNormal": lambda n, s, **k: pm.LogitNormal(n, 0.5, s, **k),
    "Lognormal": lambda n, s, **k: pm.Lognormal(n, s, tau=4, **k),
    "MatrixNormal": lambda n, s, **k: pm.MatrixNormal(n, np.zeros((2, 2)), rowcov=s * COV, colcov=COV, **k),
    "Mixture": lambda n, s, **k: pm.Mixture(n, [0.3, 0.7], [pm.Gamma.dist(3, s), pm.Exponential.dist(s)], **k),
    "Moyal": lambda n, s, **k: pm.Moyal(n, 1, s, **k),
    "Multinomial": lambda n, s, **k: pm.Multinomial(n, 10, three(s), **k),
    "MvGaussianRandomWalk": lambda n, s, **k: pm.MvGaussianRandomWalk(
        n, np.zeros(2), cov=s * COV, init_dist=pair(), steps=2, **k
    ),
    "MvNormal": lambda n, s, **k: pm.MvNormal(n, [0, 1], tau=s * COV, **k),
    "MvStudentT": lambda n, s, **k: pm.MvStudentT(n, nu=5, mu=[0, 1], scale=s * COV, **k),
    "MvStudentTRandomWalk": lambda n, s, **k: pm.MvStudentTRandomWalk(
        n, nu=5, mu=np.zeros(2), scale=s * COV, init_dist=pair(), steps=2, **k
    ),
    "NegativeBinomial": lambda n, s, **k: pm.NegativeBinomial(n, mu=pt.exp(s), alpha=3, **k),
    "Normal": lambda n, s, **k: pm.Normal(n, s, s, **k),
    "NormalMixture": lambda n, s, **k: pm.NormalMixture(n, [0.3, 0.7], mu=[-1, 1], sigma=s, **k),
    "OrderedLogistic": lambda n, s, **k: pm.OrderedLogistic(n, eta=s, cutpoints=[0, 1, 2.5], **k),
    "OrderedMultinomial": lambda n, s, **k: pm.OrderedMultinomial(n, eta=s, cutpoints=[0.5, 2], n=10, **k),
    "OrderedProbit": lambda n, s, **k: pm.OrderedProbit(n, eta=s, cutpoints=[0.5, 1, 2.5], **k),
    "Pareto": lambda n, s, **k: pm.Pareto(n, 3 * s, 1, **k),
    "Poisson": lambda n, s, **k: pm.Poisson(n, pt.exp(s), **k),
    "PolyaGamma": lambda n, s, **k: pm.PolyaGamma(n, h=2, z=s, **k),
    "RandomWalk": lambda n, s, **k: pm.RandomWalk(
        n, init_dist=start(), innovation_dist=pm.Logistic.dist(0, s), steps=4, **k
    ),
    "Rice": lambda n, s, **k: pm.Rice(n, nu=s, sigma=1, **k),
    "SkewNormal": lambda n, s, **k: pm.SkewNormal(n, mu=0, sigma=1, alpha=s, **k),
    "SkewStudentT": lambda n, s, **k: pm.SkewStudentT(n, a=3, b=4, mu=0, sigma=s, **k),
    "StickBreakingWeights": lambda n, s, **k: pm.StickBreakingWeights(n, alpha=2 * s, K=2, **k),
    "StudentT": lambda n, s, **k: pm.StudentT(n, nu=3 * s, mu=0, sigma=s, **k),
    "Triangular": lambda n, s, **k: pm.Triangular(n, lower=0, c=share(s), upper=2, **k),
    "Truncated": lambda n, s, **k: pm.Truncated(n, pm.Gamma.dist(2, s), lower=0.5, upper=4, **k),
    "TruncatedNormal": lambda n, s, **k: pm.TruncatedNormal(n, s, 1, lower=0.5, upper=4, **k),
    "Uniform": lambda n, s, **k: pm.Uniform(n, -1, s, **k),
    "VonMises": lambda n, s, **k: pm.VonMises(n, 0.5, 4 * s, **k),
    "Wald": lambda n, s, **k: pm.Wald(n, mu=s, lam=3, **k),
    "Weibull": lambda n, s, **k: pm.Weibull(n, s, 2, **k),
    "Wishart": lambda n, s, **k: pm.Wishart(n, 5, s * COV / 5, **k),
    "WishartBartlett": lambda n, s, **k: pm.WishartBartlett(n, COV / 5, 5),
    "ZeroInflatedBinomial": lambda n, s, **k: pm.ZeroInflatedBinomial(n, 0.7, 10, share(s), **k),
    "ZeroInflatedNegativeBinomial": lambda n, s, **k: pm.ZeroInflatedNegativeBinomial(n, 0.7, mu=s, alpha=3, **k),
    "ZeroInflatedPoisson": lambda n, s, **k: pm.ZeroInflatedPoisson(n, share(s), 2 * s, **k),
    "ZeroSumNormal": lambda n, s, **k: pm.ZeroSumNormal(n, s, support_shape=(3,), **k),
}
#: Base classes, and the one distribution that has no density: PyMC fits it by SMC.
NOT_DENSITIES = {"Continuous", "Discrete", "Distribution", "SymbolicRandomVariable", "Simulator"}
#: PyMC has no way to draw or to observe these, or they take no parameter.
PRIORS_ONLY = {"DiracDelta", "Flat", "HalfFlat", "ICAR", "Interpolated", "LKJCholeskyCov", "LKJCorr", "WishartBartlett"}
#: As priors these have a point mass beside a density, which PyMC does not sample.
LIKELIHOODS_ONLY = {"Censored", "HurdleGamma", "HurdleLogNormal"}


def as_prior(name):
    with pm.Model() as model:
        x = DISTRIBUTIONS[name]("x", 1.5)
        pm.Normal("y", x.ravel()[-1], 2, observed=[0.5, 1.5])
    return model


def as_likelihood(name):
    with pm.Model():
        truth = DISTRIBUTIONS[name]("y", 1.5)
    y = pm.draw(truth, 8, random_seed=0, mode="FAST_COMPILE")
    with pm.Model() as model:
        DISTRIBUTIONS[name]("y", pm.LogNormal("s", 0.4, 0.3), observed=y[0] if name == "CAR" else y)
    return model


def kernel():
    return pm.gp.cov.Matern52(1, pm.LogNormal("length", 0, 0.3))


def observe(f):
    pm.Normal("y", f, 1, observed=np.sin(X[:, 0]))


def noise():
    return pm.LogNormal("noise", -0.5, 0.3)


PROCESSES = {
    "HSGP": lambda: observe(pm.gp.HSGP(m=[5], c=1.5, cov_func=kernel()).prior("f", X)),
    "HSGPPeriodic": lambda: observe(
        pm.gp.HSGPPeriodic(m=3, cov_func=pm.gp.cov.Periodic(1, 2, pm.LogNormal("length", 0, 0.3))).prior("f", X)
    ),
    "Latent": lambda: observe(pm.gp.Latent(cov_func=kernel()).prior("f", X)),
    "LatentKron": lambda: observe(pm.gp.LatentKron(cov_funcs=[kernel(), pm.gp.cov.ExpQuad(1, 1)]).prior("f", GRID)),
    "Marginal": lambda: pm.gp.Marginal(cov_func=kernel()).marginal_likelihood("y", X, np.sin(X[:, 0]), noise()),
    "MarginalApprox": lambda: pm.gp.MarginalApprox(approx="FITC", cov_func=kernel()).marginal_likelihood(
        "y", X, X[::2], np.sin(X[:, 0]), noise()
    ),
    "MarginalKron": lambda: pm.gp.MarginalKron(cov_funcs=[kernel(), pm.gp.cov.ExpQuad(1, 1)]).marginal_likelihood(
        "y", GRID, np.sin(X[:, 0]), noise()
    ),
    "MarginalSparse": lambda: pm.gp.MarginalSparse(approx="VFE", cov_func=kernel()).marginal_likelihood(
        "y", X, X[::2], np.sin(X[:, 0]), noise()
    ),
    "TP": lambda: observe(pm.gp.TP(scale_func=kernel(), nu=5).prior("f", X)),
}

CASES = [
    *(f"{name} prior" for name in DISTRIBUTIONS if name not in LIKELIHOODS_ONLY),
    *(f"{name} likelihood" for name in DISTRIBUTIONS if name not in PRIORS_ONLY),
    *(f"{name} process" for name in PROCESSES),
]


def model_of(case):
    name, role = case.split()
    if role != "process":
        return as_prior(name) if role == "prior" else as_likelihood(name)
    with pm.Model() as model:
        PROCESSES[name]()
    return model
