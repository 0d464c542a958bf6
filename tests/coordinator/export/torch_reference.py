"""Builds a graph trainer and a torch module with the same weights, for comparison."""

import safetensors.torch
import torch

from model_runtime.graph_trainer import GraphTrainer


def create_graph_trainer(model):
    trainer = GraphTrainer(model.train_graph)
    trainer.weights[:] = model.initial_weights
    return trainer


def build_reference_module(build_module, exported_model, weights):
    module = build_module()
    module.load_state_dict(safetensors.torch.load(exported_model.to_safetensors(weights)), strict=True)
    return module


def to_tensor(array):
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)
