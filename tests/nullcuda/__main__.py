import os
import sys

from tests.nullcuda.build import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
