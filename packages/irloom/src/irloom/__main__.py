"""`python -m irloom`, for a checkout that is not installed."""

from irloom._cli import main

raise SystemExit(main())
