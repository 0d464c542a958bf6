"""Double deep Q-learning (van Hasselt et al. 2016) for the network that scores devices.

The Q-value of a round is a state value plus the mean advantage of the selected devices over the other candidates.
Selection needs only the advantage, so the state value may use the accuracy, which a real coordinator need not know.
"""

import copy
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from coordinator.methods.selection.features import FEATURE_DESCRIPTIONS
from coordinator.methods.selection.network import HIDDEN_UNIT_COUNT, SelectorNetwork
from covey.selector.episodes import SelectionRound, SelectionTransition

DISCOUNT_FACTOR = 0.8
_REPLAY_BUFFER_SIZE = 4000
_BATCH_SIZE = 64
_STEPS_PER_EPISODE = 100
_TARGET_SYNC_INTERVAL_STEPS = 25
_LEARNING_RATE = 0.005
_WEIGHT_DECAY = 0.1


class RoundBatch(NamedTuple):
    features: Tensor
    """The shape is (round, selection slot, candidate, feature), padded with zeros."""
    valid_mask: Tensor
    state_features: Tensor

    @classmethod
    def from_rounds(cls, rounds: Sequence[SelectionRound]) -> RoundBatch:
        slot_count = max(len(selection_round.candidate_features) for selection_round in rounds)
        candidate_count = max(
            len(candidates) for selection_round in rounds for candidates in selection_round.candidate_features
        )
        features = np.zeros((len(rounds), slot_count, candidate_count, len(FEATURE_DESCRIPTIONS)), np.float32)
        valid_mask = np.zeros(features.shape[:-1], bool)
        for round_index, selection_round in enumerate(rounds):
            for slot, candidates in enumerate(selection_round.candidate_features):
                features[round_index, slot, : len(candidates)] = candidates
                valid_mask[round_index, slot, : len(candidates)] = True
        state_features = torch.tensor([selection_round.state_features for selection_round in rounds])
        return cls(torch.from_numpy(features), torch.from_numpy(valid_mask), state_features)


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(len(FEATURE_DESCRIPTIONS), HIDDEN_UNIT_COUNT)
        self.output = nn.Linear(HIDDEN_UNIT_COUNT, 1, bias=False)
        self.value = nn.Sequential(nn.Linear(3, HIDDEN_UNIT_COUNT), nn.Tanh(), nn.Linear(HIDDEN_UNIT_COUNT, 1))
        nn.init.zeros_(self.output.weight)

    def forward(self, batch: RoundBatch) -> Tensor:
        """Return the Q-value of each candidate for each selection slot."""
        scores = self.output(torch.tanh(self.hidden(batch.features))).squeeze(-1)
        advantages = scores - _compute_masked_mean(scores, batch.valid_mask).unsqueeze(-1)
        values: Tensor = self.value(batch.state_features).unsqueeze(-1) / (1 - DISCOUNT_FACTOR) + advantages
        return values


def compute_double_q_targets(
    rewards: Tensor, non_terminal_mask: Tensor, online_q_values: Tensor, target_q_values: Tensor, valid_mask: Tensor
) -> Tensor:
    """Return the TD targets. The online network selects the next actions, and the target network evaluates them."""
    actions = online_q_values.masked_fill(~valid_mask, -torch.inf).argmax(dim=-1, keepdim=True)
    next_values = _compute_masked_mean(target_q_values.gather(-1, actions).squeeze(-1), valid_mask[..., 0])
    return rewards + DISCOUNT_FACTOR * non_terminal_mask * next_values


def _compute_masked_mean(values: Tensor, valid_mask: Tensor) -> Tensor:
    return (values * valid_mask).sum(dim=-1) / valid_mask.sum(dim=-1).clamp(min=1)


class DoubleDqnTrainer:
    def __init__(self, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._online_network = QNetwork()
        self._target_network = copy.deepcopy(self._online_network)
        self._rng = np.random.default_rng(seed)
        self._optimiser = torch.optim.AdamW(
            self._online_network.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY
        )
        self.replay_buffer: deque[SelectionTransition] = deque(maxlen=_REPLAY_BUFFER_SIZE)

    def export_selector(self) -> SelectorNetwork:
        network = self._online_network
        weights = network.hidden.weight, network.hidden.bias, network.output.weight[0]
        return SelectorNetwork(*(tensor.detach().numpy().copy() for tensor in weights))

    def train_on_transitions(self, transitions: Sequence[SelectionTransition]) -> None:
        """Add `transitions` to the replay buffer, and train on batches sampled from the whole buffer."""
        self.replay_buffer.extend(transitions)
        for step in range(_STEPS_PER_EPISODE if self.replay_buffer else 0):
            if step % _TARGET_SYNC_INTERVAL_STEPS == 0:
                self._target_network.load_state_dict(self._online_network.state_dict())
            # The learning rate decays within each episode, so that the last few batches do not dominate.
            self._optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEPS_PER_EPISODE)
            indices = self._rng.integers(len(self.replay_buffer), size=_BATCH_SIZE)
            self._train_on_batch([self.replay_buffer[index] for index in indices])

    def _train_on_batch(self, transitions: list[SelectionTransition]) -> None:
        batch = RoundBatch.from_rounds([transition.round for transition in transitions])
        next_batch = RoundBatch.from_rounds([transition.next_round or transition.round for transition in transitions])
        rewards = torch.tensor([transition.reward for transition in transitions])
        non_terminal_mask = torch.tensor([transition.next_round is not None for transition in transitions])
        with torch.no_grad():
            targets = compute_double_q_targets(
                rewards,
                non_terminal_mask,
                self._online_network(next_batch),
                self._target_network(next_batch),
                next_batch.valid_mask,
            )
        q_values = _compute_masked_mean(self._online_network(batch)[..., 0], batch.valid_mask[..., 0])
        self._optimiser.zero_grad()
        torch.autograd.backward(nn.functional.smooth_l1_loss(q_values, targets))
        self._optimiser.step()
