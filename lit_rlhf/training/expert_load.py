"""How evenly a mixture's routers spread the response tokens of an iteration's updates over the experts."""

from lit_rlhf.models.network import Network
from lit_rlhf.parallel import ranks

EXPERT_METRICS = ("experts/max_load", "experts/max_rank_load", "experts/idle_fraction", "experts/overruled_fraction")


def expert_metrics(network: Network) -> dict[str, float]:
    """Since the last call, which every rank must make. A dense model has none."""
    if network.routers is None:
        return {}
    counts = ranks.sum_over_ranks(network.routers.take_counts()).double()
    tokens, overruled = counts[:, :-1], counts[:, -1]
    if not tokens.any():
        return {}
    metrics = {
        "experts/max_load": (tokens.amax(1) / tokens.mean(1)).nanmean(),
        "experts/idle_fraction": (tokens == 0).double().mean(),
        "experts/overruled_fraction": overruled.sum() / tokens.sum(),
    }
    if (size := network.dims.expert_size) > 1:
        by_rank = tokens.unflatten(1, (size, -1)).sum(-1)
        metrics["experts/max_rank_load"] = (by_rank.amax(1) / by_rank.mean(1)).nanmean()
    return {name: float(value) for name, value in metrics.items()}
