# Run these with `just`, or with `tools/just` if you have none. tools/run makes .venv when one is needed.
# Keep each recipe to one line of sh: offline, tools/just runs that line itself.

set positional-arguments

export TAPGATE_ROOT := justfile_directory()

[private]
default:
    @tools/just --list --unsorted

# Run the gates: on the GPU if there is one, else in Triton's interpreter
[no-cd, no-exit-message]
gate *args:
    @"$TAPGATE_ROOT/tools/run" tapgate gate "$@"

# Run the gates on a GPU; exit 69 without one
[no-cd, no-exit-message]
gate-gpu-qwen35moe-mtp *args:
    @"$TAPGATE_ROOT/tools/run" tapgate gate --require-gpu "$@"

# Run the gates of a *.gates.toml list as pytest items, one worker to a GPU
[no-cd, no-exit-message]
gate-gpus *args:
    @"$TAPGATE_ROOT/tools/run" pytest -p tapgate.tools.runner.pytest_plugin --require-gpu -n auto "$@"

[private, no-cd, no-exit-message]
gate-cards *args:
    @"$TAPGATE_ROOT/tools/just" gate-gpus "$@"

# Dump llama.cpp's taps and install them as a reference set
[no-cd, no-exit-message]
dump-refset *args:
    @"$TAPGATE_ROOT/tools/run" --with dump tapgate dump "$@"

# Run any tapgate command
[no-cd, no-exit-message]
tapgate *args:
    @"$TAPGATE_ROOT/tools/run" tapgate "$@"

# Run the tests; those that need a GPU are skipped without one
[no-exit-message]
test *args:
    @cd "$TAPGATE_ROOT" && tools/run --with test pytest -n auto --maxprocesses 4 --dist loadfile "$@"

# Make seeded, blind edits to the kernels, run the gates on each, and list the survivors
[no-cd, no-exit-message]
blind-edits *args:
    @"$TAPGATE_ROOT/tools/run" python -m tapgate.tools.dev.blind_edits "$@"

# Check style, types and the workflows
[no-exit-message]
lint:
    @cd "$TAPGATE_ROOT" && tools/run --with lint sh -c 'ruff check . && ruff format --check . && mypy && zizmor --offline -q .github'
