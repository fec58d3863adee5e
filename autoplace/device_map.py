"""Reading and checking a device map."""

from __future__ import annotations

import abc
from collections.abc import Mapping

from torch import nn

from autoplace.devices import DeviceLike


class MapSource(abc.ABC):
    """Something that `attach` takes in place of a map: a plan."""

    @abc.abstractmethod
    def _map_for(self, components: Mapping[str, nn.Module]) -> Mapping[str, DeviceLike]:
        """The map for these very modules, each key starting with its component's name.

        Raises PlacementError if they are not what was planned for.
        """
