"""Jobs are what the scheduler schedules. A request has a job for each of its choices or texts.

All that differs between kinds of request, or kinds of model, is in these classes: each job states its next work, and
takes the results. `dispatch` makes the jobs of a request.
"""

from puna.engine.jobs.base import Forward, Job, RequestHandle, Work

__all__ = ["Forward", "Job", "RequestHandle", "Work"]
