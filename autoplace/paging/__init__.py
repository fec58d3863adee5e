"""Paging: a device's storages rest on the host while there is no room for them, and return before they are used.

Every tensor stays on the device that the program asked for. Only its bytes leave. Code outside this folder uses what
`pager.py` exports, and so does `report/`. Only `autoplace check` looks deeper. Inside, each class answers one question:

- `Page`: where are this storage's bytes?
- `Ledger`: which page is this tensor in? It is for the whole process, and has the one lock.
- `Card`: what is on this device? `room.py` decides what leaves or returns, the card's `schedule/` advises it, and its
  `Copier` moves the bytes.
- `Operation`: what does this one operator need, on which cards? `mode.py` makes one, and `attempts.py` runs it.

`guards/` covers what reaches memory without an operator, and `lending/` uses other cards as more places for bytes and
kernels. docs/architecture.md follows one operator through the files.
"""
