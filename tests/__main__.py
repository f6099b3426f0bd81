"""Runs the tests: `python -m tests [--reference] [PATTERN ...]`. The Makefile builds what they need."""

import sys
import unittest
from pathlib import Path

patterns = [word for word in sys.argv[1:] if word != "--reference"]
loader = unittest.TestLoader()
loader.testNamePatterns = [f"*{pattern}*" for pattern in patterns] or None
root = Path(__file__).parent
suite = loader.discover(str(root), "live_*.py" if "--reference" in sys.argv else "test_*.py", str(root.parent))
result = unittest.TextTestRunner(stream=sys.stdout, verbosity=2 if "--reference" in sys.argv else 1).run(suite)

for test, reason in result.skipped:
    print(f"skipped {test.id()}: {reason}")
failed = len({getattr(test, "test_case", test).id() for test, _ in result.failures + result.errors})
skipped = f", {len(result.skipped)} skipped" if result.skipped else ""
print(f"{max(0, result.testsRun - failed - len(result.skipped))} passed, {failed} failed{skipped}")
sys.exit(not result.wasSuccessful() or not result.testsRun)
