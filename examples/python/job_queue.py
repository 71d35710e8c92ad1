"""A job queue for several processes that loses no job when a worker is killed.

    python examples/python/job_queue.py

A cluster of one node holds the log. Producers append jobs. Each worker owns a share of the offsets,
and a cursor that says how far it has got. It appends each result as a numbered batch and then
moves its cursor, so a worker that dies between the two does the job again, but stores its result
once.
"""

import multiprocessing
import os
import signal
import sys
import tempfile

import tidelog

PRODUCERS, WORKERS, JOBS_EACH = 3, 2, 40
JOB, RESULT = b"job", b"result"


def produce(url: str, producer: int) -> None:
    with tidelog.connect(url) as log:
        for number in range(producer * JOBS_EACH, (producer + 1) * JOBS_EACH):
            log.append(b"%d" % number, key=JOB)


def work(url: str, worker: int, dies_at: int | None) -> None:
    with tidelog.connect(url) as log:
        cursor = log.cursor(f"worker {worker}")
        # The count of this worker's jobs numbers its results, so it is the same after a restart.
        jobs = (entry for entry in log.read(follow=True) if entry.key == JOB)
        mine = (job for index, job in enumerate(jobs) if index % WORKERS == worker)
        done = cursor.offset or 0
        for sequence, job in enumerate(mine):
            if job.offset < done or job.value is None:
                continue
            square = b"%d" % int(job.value) ** 2
            log.append(square, key=RESULT, producer=worker, sequence=sequence)
            if sequence == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            cursor.commit(job.offset + 1)


def main() -> int:
    processes = multiprocessing.get_context("spawn")

    def start(*arguments: object, target: object = work) -> multiprocessing.process.BaseProcess:
        assert callable(target)
        process = processes.Process(target=target, args=(node.url, *arguments), daemon=True)
        process.start()
        return process

    with tempfile.TemporaryDirectory() as data, tidelog.Node(data, listen="127.0.0.1:0") as node:
        producers = [start(number, target=produce) for number in range(PRODUCERS)]
        workers = [start(number, 10 if number == 0 else None) for number in range(WORKERS)]
        workers[0].join()
        print(f"worker 0 was killed by signal {-(workers[0].exitcode or 0)}; starting it again")
        workers[0] = start(0, None)

        expected = sorted(number**2 for number in range(PRODUCERS * JOBS_EACH))
        entries = node.log.read(0, 2 * len(expected), follow=True, timeout=60)
        results = [int(entry.value or b"") for entry in entries if entry.key == RESULT]
        for process in producers + workers:
            process.kill()
            process.join()
        is_right = sorted(results) == expected and node.log.next_offset == 2 * len(expected)
    print(
        f"{len(results)} results for {len(expected)} jobs: {'each once' if is_right else 'WRONG'}"
    )
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
