"""The names under which version 1 files hold two policies."""

from mf_agents.planning.games.policies import DecodedPolicy, MixturePolicy
from mf_envs.storage import Storable

Storable._by_name |= {f"{__name__}:{kind.__name__}": kind for kind in (DecodedPolicy, MixturePolicy)}
