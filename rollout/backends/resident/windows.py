"""The pages of layers with a sliding window, which a row gives up once its window has passed them."""

from collections import OrderedDict

import numpy as np

from rollout.backends.resident.pages import PagePool, Pages
from rollout.prompts import Tokens


class WindowedPool(PagePool):
    """Each page has a *window page* from a smaller pool, for as long as some row's window reaches it.

    One that no row holds stays with its page until it is needed, so that a cached prefix can end there.
    """

    window_pages: np.ndarray

    def __init__(self, pages: int, window_pages: int, window: int, page_size: int, remembers: bool = True) -> None:
        self._window_pages, self._window = window_pages, window
        super().__init__(pages, page_size, remembers)

    def clear(self) -> None:
        super().clear()
        self.window_pages = np.full(self.pages, -1, np.int32)
        self._holders = [0] * self.pages
        self._blank_windows = list(range(self._window_pages))
        self._idle_windows: OrderedDict[int, None] = OrderedDict()  # by their pages, oldest first

    @property
    def free_windows(self) -> int:
        return len(self._blank_windows) + len(self._idle_windows)

    def passed(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self.page_size

    def has_room(self, amount: int, shared: Pages) -> bool:
        unheld = sum(not self._holders[page] for page in self._in_window(shared))
        return super().has_room(amount, shared) and amount + unheld <= self.free_windows

    def find(self, tokens: Tokens, length: int, images: bytes) -> Pages:
        pages, usable, unbroken_from = super().find(tokens, length, images), 0, 0
        for count, page in enumerate(pages, 1):
            if self.window_pages[page] < 0:
                unbroken_from = count
            elif unbroken_from <= self.passed(count * self.page_size):
                usable = count
        return pages[:usable]

    def hold(self, pages: Pages) -> None:
        super().hold(pages)
        for page in self._in_window(pages):
            self._idle_windows.pop(page, None)
            self._holders[page] += 1

    def allocate(self, amount: int) -> Pages:
        pages = super().allocate(amount)
        for page in pages:
            self._holders[page] = 1
            if page in self._idle_windows:
                del self._idle_windows[page]
            elif self._blank_windows:
                self.window_pages[page] = self._blank_windows.pop()
            else:
                former, _ = self._idle_windows.popitem(last=False)
                self.window_pages[[page, former]] = self.window_pages[former], -1
        return pages

    def release_windows(self, pages: Pages) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._idle_windows[page] = None
                self._idle_windows.move_to_end(page, last=page in self._known)  # no prefix ends in an unknown page

    def _in_window(self, prefix: Pages) -> Pages:
        return prefix[self.passed(len(prefix) * self.page_size) :]
