"""Running the jobs that wait in a database: the runner, and the process that it gives each."""
