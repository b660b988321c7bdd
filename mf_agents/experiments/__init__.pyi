from .folder import read_results as read_results
from .reports import report as report
from .reproductions import reproduce as reproduce
from .runner import compare as compare
from .runner import run_sweep as run_sweep
from .solutions import solve_env as solve_env
