"""One device storage that may leave its device, and the places that hold its bytes.

A page has a `state`, which says whether its device holds its bytes, and may have a `copy` elsewhere: in pinned memory,
in ordinary memory, in a file, or in a file and in memory at once. The rules are these:

1. While a page has a copy, that holds its current bytes. So whatever may write a page first releases the copy, and a
   page that has one can leave without a download.
2. A page that is out has a copy. It cannot leave without one, and keeps it until it is back. A copy in a file may
   still drop the bytes that it has in memory as well.
3. A kept page has no copy and never leaves, because something that paging cannot see points into it.
4. Compute must wait for `arrival` before it uses the page, and for `departure` too before it writes or frees it.
5. A page is marked as out before its memory is freed, and as here only once its upload is queued. So Ctrl-C between any
   two lines leaves it in one state or the other.
6. A page that is an exact cast of another holds that one's copy in trust once it has died, as `narrow`. A write to
   either ends this.
7. Only the methods here assign the fields, but for those under "For the schedule", which belong to `schedule/`.

The page only keeps the record. `copier.py` moves the bytes, and `room.py` decides when.
"""

from __future__ import annotations

import dataclasses
import enum
import weakref
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, UntypedStorage

if TYPE_CHECKING:
    from collections.abc import Callable


class State(enum.Enum):
    HERE = enum.auto()  # on its device, and free to leave
    OUT = enum.auto()  # only its copy holds its bytes
    KEPT = enum.auto()  # on its device for good


class Role(enum.Enum):
    """A kernel may write what it does not declare. The role says whether a page is likely to be written that way."""

    UNKNOWN = enum.auto()  # not seen as a weight, or written since; it keeps only a file as its copy while it is read
    FROZEN = enum.auto()  # a weight that is only read, and so keeps its copy
    TRAINED = enum.auto()  # a weight that an optimizer's raw kernel may write; it loses its copy at every use


HERE, OUT, KEPT = State
UNKNOWN, FROZEN, TRAINED = Role
# A plain tensor that keeps coming back to be read is taken for a frozen weight, as are those inside a quantised one.
_RETURNS_OF_A_WEIGHT = 2


class Backing(Protocol):
    """A page's bytes away from its device."""

    @property
    def is_pinned(self) -> bool: ...

    @property
    def is_in_a_file(self) -> bool: ...

    @property
    def takes_memory(self) -> bool: ...

    def read(self) -> Tensor:
        """The bytes, as one row on the host. A download may still be filling them."""

    def address(self) -> int | None:
        """Where they are in the host's memory, if they stay in one place."""

    def release(self) -> None:
        """Give up the memory that they take. Bytes that are also in a file can still be read afterwards."""


@dataclasses.dataclass(slots=True)
class Narrow:
    """What a wide page remembers of the narrow one that it was cast from."""

    dtypes: tuple[torch.dtype, torch.dtype]  # the narrow one first
    source: Any  # the part of a file that the narrow one may have come from
    copy: Backing | None = None


class Page(weakref.ref[UntypedStorage]):
    """A weak reference to the storage, with what paging knows about it. Call it to get the storage, or None."""

    __slots__ = (
        *("index", "key", "name", "narrow", "nbytes", "number", "origin", "wide"),
        *("arrival", "copy", "departure", "is_weight", "returns_unwritten", "role", "shell", "state", "stays"),
        *("born", "due", "is_needed", "last_slot", "last_use", "ready_at", "returns"),
    )
    # A weak reference would compare and hash as its storage does, and fail once that has gone.
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __new__(cls, storage: UntypedStorage, on_death: Callable[[Page], None], *_: int) -> Page:
        return super().__new__(cls, storage, on_death)

    def __init__(
        self, storage: UntypedStorage, on_death: object, key: int, number: int, nbytes: int, index: int
    ) -> None:
        self.key = key  # under which the ledger finds it; torch gives it to another storage after this one's death
        self.number = number  # never given to another page
        self.name = number  # by which the schedule knows it; a cast up and back gives a new page the same name
        self.nbytes, self.index = nbytes, index  # the index is its device's
        self.origin: tuple[str, int] | None = None  # for a few pages: the script's line, and the bytes they stand for

        self.state, self.role, self.is_weight = HERE, UNKNOWN, False
        self.returns_unwritten = 0  # how often it has come back since it was last written
        self.copy: Backing | None = None
        # While it is out, its storage may point at its pinned copy (see `mirror.py`). The empty original waits here.
        self.shell: UntypedStorage | None = None
        self.arrival: Any = None  # the events that end its upload and its download, until compute has waited for them
        self.departure: Any = None
        self.narrow: Narrow | None = None
        self.wide: Page | None = None  # the latest exact cast of it
        self.stays: bool | None = None  # for a weight that was dealt to a card: whether it should need no copy there

        # For the schedule. Positions count the operators that its device has recorded.
        self.born = self.last_use = 0
        self.last_slot = -1
        self.returns = 0  # how often it has come back to the device
        self.due: int | None = None  # the recorded position at which it is expected to be used or to die
        self.is_needed = False  # it is due to be used, not to die
        self.ready_at = 0.0  # when its latest copy should end, on the schedule's clock

    # Its copy

    def take_copy(self, copy: Backing) -> None:
        """`copy` holds the page's bytes, or will once `departure` has passed. It replaces any other."""
        assert self.state is not KEPT, "a kept page may be written unseen"
        self.copy = copy

    def replace_copy(self, copy: Backing) -> None:
        """Compute must have waited for the page's copies."""
        old = self.copy
        self.take_copy(copy)
        if old is not None:
            old.release()

    def release_copy(self) -> None:
        """Compute must have waited for the page's copies, unless the page has died."""
        assert self.state is not OUT or self() is None, "the copy is all that is left of a page that is out"
        copy, self.copy = self.copy, None
        if copy is not None:
            copy.release()

    def keeps_copy_in_use(self, is_written: bool) -> bool:
        """Note that a kernel is about to use the page. False if its copy cannot be relied on after that."""
        if is_written:
            self.forget_casts()
            self.returns_unwritten = 0
            if self.role is FROZEN:
                self.role = UNKNOWN
        elif self.role is UNKNOWN and self.returns_unwritten >= _RETURNS_OF_A_WEIGHT:
            self.role = FROZEN
        if self.copy is None or is_written:
            return False
        if self.stays:  # asked once, so that it keeps its next copy if it has to leave after all
            self.stays = None
            return False
        return self.role is FROZEN or (self.role is UNKNOWN and self.copy.is_in_a_file)

    # Its state

    def leave(self) -> None:
        assert self.copy is not None and self.state is not KEPT, "a page leaves only with its copy"
        self.state = OUT

    def arrive(self, arrival: Any) -> None:
        self.arrival = arrival
        self.state = HERE
        self.returns_unwritten += 1

    def keep(self) -> None:
        assert self.state is not OUT and self.copy is None, "a page is brought back before it is kept"
        self.forget_casts()
        self.state = KEPT

    def bury(self) -> None:
        """Its storage has died, or has handed its bytes to another card."""
        heir = self.wide.narrow if self.wide is not None else None
        if heir is not None and heir.copy is None:
            self.copy, heir.copy = None, self.copy
        self.state = KEPT  # so that no list offers it again
        self.release_copy()
        self.forget_casts()

    def resize(self, nbytes: int) -> None:
        assert self.state is not OUT
        self.nbytes = nbytes

    def note_mirrored(self, shell: UntypedStorage | None) -> None:
        self.shell = shell

    # Copies that are under way

    def note_download(self, departure: Any) -> None:
        self.departure = departure

    def note_arrived(self) -> None:
        self.arrival = None

    def note_departed(self) -> None:
        self.departure = None

    # Casts

    def note_widened(self, wide: Page, narrow: Narrow) -> None:
        self.wide, wide.narrow, wide.name = wide, narrow, -self.name

    def succeed(self, wide: Page) -> None:
        """This new page is `wide` cast back, and so has the bytes of the page that `wide` came from."""
        assert wide.narrow is not None
        self.name, self.role, self.is_weight = -wide.name, FROZEN, True
        wide.narrow.copy, self.copy = None, wide.narrow.copy

    def forget_casts(self) -> None:
        self.wide = None
        if self.narrow is not None:
            narrow, self.narrow = self.narrow, None
            if narrow.copy is not None:
                narrow.copy.release()

    # Its role

    def note_training(self) -> None:
        """It is a weight that is used with gradients on."""
        self.is_weight, self.role = True, TRAINED
        self.forget_casts()

    def note_reading(self, may_be_trained: bool) -> None:
        """It is a weight that is used without gradients. One that has been trained stays so while it could be again."""
        self.is_weight = True
        if self.role is UNKNOWN or not may_be_trained:
            self.role = FROZEN

    def note_dealt(self, stays: bool | None) -> None:
        self.stays = stays

    def take_role_of(self, other: Page) -> None:
        """This new page has the bytes that `other` has on another card."""
        self.is_weight, self.role = other.is_weight, other.role
