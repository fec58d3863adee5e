"""Other cards lend their memory and their time to the one that the script uses, which is *home*.

Every tensor still says that it is on the home card. But its storage may be *away*: it is empty, and a *twin* on a
borrowed card has its bytes. A twin is an ordinary storage of that card, so that card pages it like any other.

- `turns.py` watches module calls. It gives each block of a model a seat on a card, as `dealing.py` advises.
- `offers.py` says which cards may be borrowed.
- `lender.py` runs each operator on one card, on aliases of its operands, and labels the results with the home card.
- `carrier.py` moves bytes between cards, and `twins.py` records where they are.

Only torch's own kernels travel. Anything else gets its operands brought home first. A kernel that passes every guard
finds a null address, and never another card's.

Two cards work at once without any code for it. autograd sees one device, so nothing makes the recomputation of a block
on one card wait for the backward of the next block on the other.
"""
