"""Pages that rest in the files they were loaded from, so that a model may be larger than the host's RAM.

`finder.py` guesses, at an upload, which part of a file the bytes came from. Before a page relies on that guess, the
bytes are compared. From then on `file_copy.py` stands in for a host copy, and checks every read against a checksum.
`resting.py` says when to rely on a file, and `parking.py` maps one for a weight that returns to the host.
`reader.py` reads on a thread, ahead of use. `guards/saves.py` copies pages out before the script overwrites their file.
"""
