"""The bookkeeping beside a run's server. `coordinator` joins the parts."""
