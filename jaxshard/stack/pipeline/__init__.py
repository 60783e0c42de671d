"""Pipeline parallelism: schedules, and layers on their stages."""
