"""Every private torch API that the runtime and the planner use.

Importing these files never fails. A name that torch has dropped becomes a harmless fallback, and the proof in
`proofs.py` of the feature that needs it then fails at its first use.
"""
