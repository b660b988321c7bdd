"""Train one shared policy on an N-agent env with TorchRL, and score it exactly in the mean-field limit."""

import pettingzoo
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper
from torchrl.modules import ProbabilisticActor

import mf_envs

torch.manual_seed(0)
crowd = pettingzoo.make("parallel", "mf/BeachBar-v0", n_agents=20, size=6, horizon=3)
model = crowd.unwrapped.model
# The agents are named agent_0, agent_1 and so on, so TorchRL stacks them in one group, "agent".
env = PettingZooWrapper(crowd, categorical_actions=True, seed=0)
# TorchRL encodes the observation (step, state) as two one-hot vectors.
width = model.horizon + 1 + model.n_states
network = torch.nn.Sequential(
    torch.nn.Linear(width, 32), torch.nn.Tanh(), torch.nn.Linear(32, model.n_actions)
)


def logits(observation):
    return network(observation.float())


actor = ProbabilisticActor(
    TensorDictModule(logits, in_keys=[("agent", "observation")], out_keys=[("agent", "logits")]),
    in_keys={"logits": ("agent", "logits")},
    out_keys=[env.action_key],
    distribution_class=torch.distributions.Categorical,
    default_interaction_type="random",
)
optimiser = torch.optim.Adam(network.parameters(), lr=0.02)

for _ in range(60):  # REINFORCE, with the agents' mean return as the baseline
    with torch.no_grad():
        episode = env.rollout(model.horizon, actor)
    returns = episode["next", "agent", "reward"].squeeze(-1).flip(0).cumsum(0).flip(0)  # (H, agents)
    advantages = returns - returns.mean(dim=1, keepdim=True)
    loss = -(actor.get_dist(episode).log_prob(episode[env.action_key]) * advantages).mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

steps, states = torch.eye(model.horizon + 1)[:-1], torch.eye(model.n_states)
every_observation = torch.stack([torch.cat([step, state]) for step in steps for state in states])
policy = logits(every_observation).detach().softmax(dim=-1).reshape(model.policy_shape).numpy()
before, after = mf_envs.exploitability(model, None), mf_envs.exploitability(model, policy)
print(f"exploitability: {before:.3f} for uniform play, {after:.3f} after training")
assert after < before / 2
