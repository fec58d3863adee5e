"""The rules at the top of page.py."""

import pytest
import torch

from autoplace.paging.page import FROZEN, OUT, TRAINED, UNKNOWN, Page


class Copy:
    def __init__(self, is_in_a_file=False):
        self.is_in_a_file, self.releases = is_in_a_file, 0

    def release(self):
        self.releases += 1


@pytest.fixture
def page():
    storage = torch.UntypedStorage(8)
    yield Page(storage, lambda page: None, 0, 0, 8, 0)


def test_a_page_leaves_only_with_a_copy_and_keeps_it_while_it_is_out(page):
    with pytest.raises(AssertionError):
        page.leave()
    page.take_copy(copy := Copy())
    page.leave()
    for forbidden in (page.release_copy, page.keep):
        with pytest.raises(AssertionError):
            forbidden()
    assert (page.state, page.copy, copy.releases) == (OUT, copy, 0)


def test_a_kept_page_takes_no_copy(page):
    page.keep()
    with pytest.raises(AssertionError):
        page.take_copy(Copy())


@pytest.mark.parametrize(
    ("role", "is_in_a_file", "keeps"),
    [(FROZEN, False, True), (UNKNOWN, False, False), (UNKNOWN, True, True), (TRAINED, True, False)],
)
def test_which_pages_keep_their_copy_while_they_are_read(page, role, is_in_a_file, keeps):
    if role is not UNKNOWN:
        page.note_training() if role is TRAINED else page.note_reading(may_be_trained=False)
    page.take_copy(Copy(is_in_a_file))
    assert page.keeps_copy_in_use(is_written=False) == keeps
    assert not page.keeps_copy_in_use(is_written=True) and page.role is not FROZEN
