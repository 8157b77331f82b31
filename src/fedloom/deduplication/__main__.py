"""A worker process of `fedloom dedup`, which runs some of the parties."""

from fedloom.processes import pipes_to_parent

if __name__ == "__main__":
    pipes = pipes_to_parent()

    from fedloom.models.process_settings import tune_process

    tune_process()

    from fedloom.deduplication.pool import serve

    serve(pipes)
