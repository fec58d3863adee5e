"""Simulated accelerators, to run multi-device code on a machine that has none."""

from autoplace.testing._simulation import Simulation, simulate

__all__ = ["Simulation", "simulate"]
