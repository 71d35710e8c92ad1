"""A job queue for several processes that loses no job when a worker is killed, and does none twice.

    python examples/python/job_queue.py

A cluster of one node holds the jobs in a topic. The workers are a consumer group, so they share its
partitions, and take over those of one that dies. A worker stores a result and then commits its job.
If it dies between the two, another gets that job again. But each result is numbered by its job's
partition and offset, so the log stores it once.
"""

import multiprocessing
import os
import signal
import sys
import tempfile

import tidelog

PARTITIONS, WORKERS, JOBS = 6, 2, 120


def work(url: str, dies_after: int | None) -> None:
    with tidelog.connect(url) as cluster, cluster.topic("jobs").consume(group="squares") as jobs:
        for count, job in enumerate(jobs, 1):
            square = b"%d" % int(job.value or b"") ** 2
            cluster.append(square, producer=job.partition, sequence=job.offset)
            if count == dies_after:
                os.kill(os.getpid(), signal.SIGKILL)
            jobs.commit(job)


def main() -> int:
    processes = multiprocessing.get_context("spawn")

    def start(dies_after: int | None) -> multiprocessing.process.BaseProcess:
        process = processes.Process(target=work, args=(node.url, dies_after), daemon=True)
        process.start()
        return process

    with tempfile.TemporaryDirectory() as data, tidelog.Node(data, listen="127.0.0.1:0") as node:
        cluster = node.log
        jobs = cluster.create_topic("jobs", partitions=PARTITIONS)
        for n in range(JOBS):
            jobs.submit(b"%d" % n, key=b"%d" % n)
        jobs.sync()

        doomed = start(10)
        doomed.join()
        print(f"a worker was killed by signal {-(doomed.exitcode or 0)}; {WORKERS} others go on")
        workers = [start(None) for _ in range(WORKERS)]

        results = [int(it.value or b"") for it in cluster.read(0, JOBS, follow=True, timeout=60)]
        for worker in workers:
            worker.terminate()
            worker.join()
        is_right = sorted(results) == [n**2 for n in range(JOBS)] and cluster.next_offset == JOBS
    print(f"{len(results)} results for {JOBS} jobs: {'each once' if is_right else 'WRONG'}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
