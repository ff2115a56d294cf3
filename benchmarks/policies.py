"""PPO as small scripts write it: two nets of width 64, a rollout step by step, then minibatches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from .models import mlp

ENVIRONMENTS, HORIZON, EPOCHS, MINIBATCHES = 4, 128, 4, 4
_STATE, _ACTIONS, _DISCOUNT, _CLIP = 8, 4, 0.99, 0.2


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor, self.critic = (mlp([_STATE, 64, 64, outputs], nn.Tanh) for outputs in (_ACTIONS, 1))

    def get_action_and_value(self, state: Tensor, action: Tensor | None = None) -> tuple[Tensor, ...]:
        policy: Any = Categorical(logits=self.actor(state))
        action = policy.sample() if action is None else action
        return action, policy.log_prob(action), policy.entropy(), self.critic(state).squeeze(-1)


class Training:
    """`wrap` decorates the two functions that call the agent."""

    def __init__(self, device: torch.device, wrap: Callable[[Any], Any]) -> None:
        torch.manual_seed(0)
        self.agent = agent = Agent().to(device)
        optimizer = torch.optim.Adam(agent.parameters(), 2.5e-4, eps=1e-5)
        self._schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
        self._state, self._moves = torch.randn(ENVIRONMENTS, _STATE), torch.randn(_ACTIONS, _STATE)
        self._device = device

        def act(state: Tensor) -> tuple[Tensor, ...]:
            return agent.get_action_and_value(state)

        def step(states: Tensor, actions: Tensor, old: Tensor, values: Tensor, returns: Tensor) -> Tensor:
            _, new, entropy, value = agent.get_action_and_value(states, actions)
            ratio, gain = (new - old).exp(), returns - values
            gain = (gain - gain.mean()) / (gain.std() + 1e-8)
            loss = -torch.min(gain * ratio, gain * ratio.clamp(1 - _CLIP, 1 + _CLIP)).mean()
            loss = loss - 0.01 * entropy.mean() + 0.25 * (value - returns).square().mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        self.act, self.step = wrap(act), wrap(step)

    @torch.no_grad()
    def rollout(self) -> list[Tensor]:
        """The environments are on the host. Each is rewarded for staying near the origin."""
        seen, rewards = [], []
        for _ in range(HORIZON):
            action, chance, _, value = self.act(state := self._state.to(self._device))
            seen.append((state, action, chance, value))
            self._state = 0.9 * self._state + 0.3 * self._moves[action.cpu()]
            rewards.append(-self._state.square().mean(1))
        for i in reversed(range(HORIZON - 1)):
            rewards[i] += _DISCOUNT * rewards[i + 1]
        return [*(torch.cat(each) for each in zip(*seen, strict=True)), torch.cat(rewards).to(self._device)]

    def update(self, batch: list[Tensor]) -> None:
        for _ in range(EPOCHS):
            for rows in torch.randperm(ENVIRONMENTS * HORIZON).to(self._device).chunk(MINIBATCHES):
                self.step(*(each[rows] for each in batch))
        self._schedule.step()

    def iterate(self) -> None:
        self.update(self.rollout())
