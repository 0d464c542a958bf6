"""Runs an export: loads the model, traces it, translates it to ONNX, verifies the graphs and writes the files."""

from pathlib import Path

import safetensors.numpy
import safetensors.torch
import torch

from coordinator.export import exported_model
from coordinator.export.checks.batch_independence import check_batch_independence
from coordinator.export.checks.python_state import PythonStateSnapshot
from coordinator.export.checks.statelessness import check_statelessness
from coordinator.export.codegen.capability_graphs import build_capability_graphs
from coordinator.export.codegen.model_graphs import build_evaluation_graphs, build_training_graph
from coordinator.export.codegen.scaling_folds import find_scaling_folds
from coordinator.export.pretrained.layer_freezing import freeze_layers
from coordinator.export.pretrained.weight_loading import load_pretrained_weights
from coordinator.export.request import ExportRequest
from coordinator.export.task_inference.task import infer_task
from coordinator.export.tracing.eager_model import EagerModel
from fleet_protocol.filesystem import fsync_directory, write_and_fsync, write_atomically
from model_runtime.graph_container import GraphContainer, strip_shared_backbone
from model_runtime.readers import read_samples
from model_runtime.torch_backend.model_loader import open_user_model


def export_model(request: ExportRequest, output_directory: Path) -> None:
    """Write the export to `output_directory`, or raise `CoveyError`.

    The manifest is written last, so a directory that has a manifest is complete.
    """
    samples = None
    if request.sample_path is not None:
        samples = read_samples(request.sample_path, request.layout, request.project_directory)
    weights_path = request.weights_path and request.weights_path.absolute()
    # More threads gain little on batches this small, and lose much when the cores are busy.
    torch.set_num_threads(1)
    with open_user_model(request.model_file, request.seed) as user_model:
        user_model.check_unused_definitions()
        initial_state = PythonStateSnapshot(user_model)
        task = infer_task(user_model, request, samples)  # This runs the module, which initialises its lazy layers.
        loaded_tensor_ids: set[int] = set()
        initial_scaling = None
        if weights_path:
            loaded_tensor_ids, initial_scaling = load_pretrained_weights(user_model, task, weights_path, request)
        frozen_layers = freeze_layers(user_model, request.freeze_patterns)
        model = EagerModel(user_model, task)
        check_statelessness(model, initial_state)
        train_graph, split = build_training_graph(model, request, loaded_tensor_ids, frozen_layers)
        evaluation_graph, inference_graph = build_evaluation_graphs(model, request.batch_size, split)
        check_batch_independence(model)
        if request.capabilities:
            graphs = build_capability_graphs(model, request.capabilities, request.batch_size, split)
            auxiliary_graphs = {name: memoryview(graph) for name, graph in graphs.items()}
            train_graph = GraphContainer.from_bytes(train_graph)._replace(auxiliary_graphs=auxiliary_graphs).to_bytes()
        operation_count = model.count_operations_per_sample(split.operations_per_sample if split else 0)
        folds = find_scaling_folds(model) if request.standardise else ()
        model.set_weights(model.initial_weights)
        state_items = user_model.module.state_dict(keep_vars=True).items()
        state_dict = {key: value for key, value in state_items if isinstance(value, torch.Tensor)}
        tensors = model.get_named_tensors()
    name_by_id = {id(tensors[tensor.name]): tensor.name for tensor in model.spec.trainable + model.spec.statistics}
    manifest = exported_model.ExportManifest(
        spec=model.spec,
        tensor_name_by_state_key={
            key: name_by_id[id(tensor)] for key, tensor in state_dict.items() if id(tensor) in name_by_id
        },
        operations_per_sample=operation_count,
        decision_threshold=model.task.decision_threshold,
        scaling_folds=folds,
        initial_scaling=initial_scaling,
    )
    contents = {
        exported_model.TRAIN_FILE: train_graph,
        exported_model.EVALUATE_FILE: strip_shared_backbone(evaluation_graph, train_graph),
        exported_model.INFERENCE_FILE: inference_graph,
        exported_model.WEIGHTS_FILE: safetensors.numpy.save({"weights": model.initial_weights}),
        exported_model.STATE_FILE: safetensors.torch.save(
            {key: tensor.detach().contiguous().clone() for key, tensor in state_dict.items()}
        ),
    }
    for name, content in contents.items():
        write_and_fsync(output_directory / name, content)
    fsync_directory(output_directory)
    write_atomically(output_directory / exported_model.MANIFEST_FILE, manifest.model_dump_json().encode())
