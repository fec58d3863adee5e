"""Choosing a device map from what a run needs."""

from autoplace.planning.planner import plan
from autoplace.planning.result.plan import Plan

__all__ = ["Plan", "plan"]
