"""What one job may use. The caller limits time, by cancelling the job."""

MIB = 1 << 20

MEMORY = 2048 * MIB  # the address space of each process, and the resident memory of them all
PROCESSES = 32  # the worker counts them
THREADS = 256  # the kernel's own limit, for processes that outrun that count
OPEN_FILES = 256
SCRATCH = 256 * MIB  # each writable folder, and each file

MESSAGE = 8 * MIB  # a request, an action or a note, as JSON
NOTES = 16 * MIB  # all of a job's notes, as JSON
CALLS = 64  # in flight at once; more wait their turn
SNAPSHOT = 128 * MIB
SNAPSHOT_FILES = 20_000
OUTPUT = 4096  # the bytes kept from the end of what a harness prints

GRACE = 10.0  # the seconds that a worker gets to end a job, or to exit


def mib(size: int) -> str:
    return f"{size // MIB} MiB"
