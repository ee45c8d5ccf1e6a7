"""The pages of the KV cache, with their reference counts and the prefix cache."""

from array import array
from collections import OrderedDict
from itertools import count

import numpy as np

from rollout.prompts import Tokens

Pages = array  # of int32 page numbers; page `i` of a row holds its positions from `i * page_size`
_Key = tuple[int | bytes, bytes]  # the id of the prefix before a page (or the images' digest), and the page's tokens


class PagePool:
    """Allocates KV pages. A full page stays in the prefix cache after its last row releases it, until it is needed.

    Pages are looked up by their tokens and by the digest of the prompt's `images`. `remembers=False` caches nothing.
    """

    window_pages: np.ndarray | None = None
    """For each page, the one that layers with a sliding window use in its place, if they have a pool of their own."""

    def __init__(self, pages: int, page_size: int, remembers: bool = True) -> None:
        self.pages, self.page_size, self._remembers = pages, page_size, remembers
        self.clear()

    def clear(self) -> None:
        self._ref_counts = [0] * self.pages
        self._blank = list(range(self.pages - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached pages that no row holds, oldest first
        # A prefix is named by a number that is never used again, so a recycled page cannot pass for its parent.
        self._names = count(1)
        self._found: dict[_Key, int] = {}
        self._known: dict[int, tuple[int, _Key]] = {}  # page -> (name, key in `_found`)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, tokens: Tokens, length: int, images: bytes) -> Pages:
        """Returns the longest run of cached full pages that holds a prefix of `tokens[:length]`."""
        pages = array("i")
        name: int | bytes = images
        for index in range(length // self.page_size):
            if (page := self._found.get(self._key(name, tokens, index))) is None:
                break
            pages.append(page)
            name = self._known[page][0]
        return pages

    def has_room(self, amount: int, shared: Pages) -> bool:
        """Whether `amount` pages are free once `shared` is held."""
        return amount + sum(not self._ref_counts[page] for page in shared) <= self.free

    def passed(self, position: int) -> int:
        """Returns how many of a row's pages have left the sliding window of a query at `position`."""
        return 0

    def release_windows(self, pages: Pages) -> None:
        """Says that a row's window no longer reaches these pages."""

    def hold(self, pages: Pages) -> None:
        ref_counts = self._ref_counts
        for page in pages:
            if not ref_counts[page]:
                del self._idle[page]
            ref_counts[page] += 1

    def allocate(self, amount: int) -> Pages:
        pages = array("i")
        for _ in range(amount):
            if self._blank:
                page = self._blank.pop()
            else:
                page, _ = self._idle.popitem(last=False)
                del self._found[self._known.pop(page)[1]]
            self._ref_counts[page] = 1
            pages.append(page)
        return pages

    def publish(self, pages: Pages, tokens: Tokens, length: int, images: bytes) -> None:
        """Adds the full pages of `tokens[:length]` to the prefix cache. A cached page with the same content is kept."""
        full = length // self.page_size * self._remembers
        start = next((index for index in reversed(range(full)) if pages[index] in self._known), 0)
        name: int | bytes = images
        for index, page in enumerate(pages[start:full], start):
            if page not in self._known:
                key = self._key(name, tokens, index)
                if self._found.setdefault(key, page) == page:
                    self._known[page] = (next(self._names), key)
                page = self._found[key]
            name = self._known[page][0]

    def release(self, pages: Pages) -> None:
        for page in reversed(pages):  # so that the end of a prefix is recycled before its start
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                if page in self._known:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def _key(self, name: int | bytes, tokens: Tokens, index: int) -> _Key:
        return name, tokens[index * self.page_size : (index + 1) * self.page_size].tobytes()
