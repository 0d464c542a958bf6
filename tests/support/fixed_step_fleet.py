"""An in-memory fleet with a fixed duration per training step, so that a job's duration depends on its step count."""

from edge_agent.core.events import TrainingRequest
from tests.support.memory_fleet import MemoryFleet


class FixedStepTimeFleet(MemoryFleet):
    def __init__(self, *arguments, **options):
        self.step_s = {}
        super().__init__(*arguments, **options)

    def add_device(self, name, samples, step_s=0.05):
        self.step_s[name] = step_s
        super().add_device(name, samples)

    def get_device(self, name):
        return self.core.fleet.devices[name]

    def get_sent_jobs(self, name):
        jobs = {job.id.number: job for device, job in self.sent_messages if device == name and job.kind == "job"}
        return list(jobs.values())

    def _perform_action(self, name, action):
        if isinstance(action, TrainingRequest):
            self.agents[name] = (*self.agents[name][:3], self.step_s[name] * action.job.plan.steps)
        super()._perform_action(name, action)
