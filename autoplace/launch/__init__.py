"""`autoplace run`. Nothing here imports torch, since a script may have to set its variables first.

The launcher puts its settings into one environment variable. torch calls `_autoplace_start.py` as it is imported, and
`auto/from_environment.py` then starts paging. So every Python below the launcher pages, however it was started.
"""
