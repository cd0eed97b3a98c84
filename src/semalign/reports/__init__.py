"""Reports: tables and plots of the results of many runs."""
