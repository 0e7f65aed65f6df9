"""The source of the Grafana dashboards and the alert rules. `python -m dashboards` writes them."""

import warnings

# The SDK prefers the newer schema, but only the classic one imports into every Grafana.
warnings.filterwarnings("ignore", "Prefer using dashboardv2", DeprecationWarning)
