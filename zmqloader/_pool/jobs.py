"""This module keeps a pool's jobs: it fetches each, has it loaded, and releases it again.

- Trainers whose jobs have equal outlines share one job, and so one template. Each still has workers
  of its own, which end with its epoch unless they are persistent.
- The jobs of one program share its modules and their equal parts. Only missing parts are fetched.
- A job that its last trainer has left is kept for a few seconds, because some scripts make a new
  loader for each epoch. A new run never gets a program that was only kept in this way.
- A job is declined if the pool would hold more than its limit, or if loading it kills a process.
- If a template or a program process dies later, its jobs are fetched and loaded again.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from humanfriendly import format_size

from zmqloader._pool.job_processes import DropParts, Loaded, StartTemplate, Stored
from zmqloader._pool.job_runner import JobRunner
from zmqloader._pool.upload import PartChanged, Upload
from zmqloader._ship.parts import Outline, Part, new_hash
from zmqloader._wire.messages import Declined, Ended, JobPart, Message, Open, Opened, Task
from zmqloader._workers.group import JoinedJob, WorkerGroup
from zmqloader._workers.launcher import Launcher
from zmqloader._workers.processes import Exit, new_name

logger = logging.getLogger("zmqloader")

_KEPT_TICKS = 5  # how long a job is kept after its last trainer has left
_PATIENCE_TICKS = 3  # how long an upload may stall before another trainer is asked. This doubles.
_CHANGED = (
    "was sent an array that has been changed in place since iter(). Change the dataset only "
    "between epochs, and before the first iter() if the workers are persistent."
)


@dataclass(eq=False)
class _Program:
    """A program process, and the parts that it holds."""

    key: bytes
    hash_seed: str
    name: bytes = field(default_factory=new_name)
    jobs: list["_Job"] = field(default_factory=list)
    processes: set[bytes] = field(default_factory=set)  # the `Open.process` of its trainers so far
    parts: dict[bytes, bool] = field(default_factory=dict)  # each with whether it is complete
    upload: Upload | None = None
    unstored: int = 0  # how many pieces it has been sent and has not confirmed
    stalls: Counter[bytes] = field(default_factory=Counter)  # of uploads, by trainer
    patience: int = _PATIENCE_TICKS


@dataclass(eq=False)
class _Job:
    """A job, and how far it is from being able to start workers."""

    label: str  # for the log and the status
    outline: Outline
    program: _Program
    is_successor: bool  # It has taken the place of another job of its program.
    # The pickle is of no use once it is loaded, unless an earlier job had much the same one.
    # The next job is then likely to need most of it too.
    keeps_pickle: bool
    trainers: dict[bytes, Open] = field(default_factory=dict)
    unanswered: set[bytes] = field(default_factory=set)  # the trainers that await Opened
    template: bytes = b""  # its name, once it has been started
    workers_from: tuple[Launcher, JoinedJob | None] | None = None  # set along with `template`
    loaded: Loaded | None = None
    has_successor: bool = False  # One of its trainers has moved on, so the others soon will.
    ticks_left: int = 0  # until it is released, if it has no trainer


class Jobs:
    """The jobs of one pool. Its caller must send what is in `outbox` after every call."""

    def __init__(
        self,
        group: WorkerGroup,
        runner: JobRunner,
        workers: int,
        limit: int,
        share: Callable[[bytes], float],
    ) -> None:
        """`limit` is in bytes, and `share` gives a trainer's share of the pool's `workers`."""
        self.outbox: deque[tuple[bytes, Message]] = deque()
        self.has_freed_memory = False  # The server clears this when it has returned that.
        self._group, self._runner = group, runner
        self._workers, self._limit, self._share = workers, limit, share
        self._programs: list[_Program] = []
        self._by_trainer: dict[bytes, _Job] = {}
        self._ending: set[bytes] = set()  # the trainers that await Ended

    @property
    def has_news(self) -> bool:
        return bool(self.outbox or self._runner.events)

    def label_of(self, peer: bytes) -> str:
        return self._by_trainer[peer].label if peer in self._by_trainer else ""

    def held_bytes(self) -> int:
        return _size_of(self._jobs())

    def open(self, peer: bytes, request: Open) -> None:
        """Start a trainer's epoch, with the job that it names."""
        previous = self._by_trainer.get(peer)
        job = self._find_or_add(request, previous)
        if job is previous and job.trainers[peer].workers == request.workers:
            self._group.drop(peer)
        else:
            self.leave(peer, kept_ticks=0)
        self._by_trainer[peer], job.trainers[peer] = job, request
        job.program.processes.add(request.process)
        job.unanswered.add(peer)
        self._release_unused(make_room=self.held_bytes() > self._limit)
        if previous is not None and previous is not job:
            previous.has_successor = True
        job.has_successor = False
        job.keeps_pickle &= self._lasting_bytes() <= self._limit
        if (total := self._lasting_bytes()) > self._limit:
            size = _size_of([job])
            self._decline(
                job,
                [peer],
                f"has no room for this dataset of {format_size(size)}. It would then hold "
                f"{format_size(total)}, and its limit is {format_size(self._limit)}. Raise its "
                "--job-memory, or keep the data in a store or a memory-mapped file.",
            )
            return
        workers = request.workers or self._workers
        self._group.begin(peer, workers, bool(request.workers), request.setup)
        if job.loaded and job.workers_from:
            self._group.launch_with(peer, *job.workers_from)
        self._advance(job.program)

    def submit(self, peer: bytes, task: Task) -> None:
        """Queue a task. One that a trainer sent before it learned of a Declined is ignored."""
        if peer in self._group and (lost := self._group.submit(peer, task)):
            self.outbox.append((peer, lost))

    def accept(self, peer: bytes, message: JobPart) -> None:
        """Take a piece of a job from a trainer."""
        job = self._by_trainer.get(peer)
        if job is None or (upload := job.program.upload) is None or upload.peer != peer:
            return
        try:
            piece = upload.accept(message)
        except PartChanged:
            self._decline(job, [peer], _CHANGED)
            return
        if piece is not None:
            job.program.parts[piece.part.key] = piece.offset + len(piece.data) == piece.part.size
            job.program.unstored += 1
            self._runner.request(job.program.name, piece)
        if upload.is_over:
            logger.info("received %s of job %s", format_size(upload.size), job.label)
            job.program.upload, job.program.patience = None, _PATIENCE_TICKS
            self._advance(job.program)

    def end_workers(self, peer: bytes) -> None:
        """End a trainer's workers, and tell it when they have exited."""
        self._group.remove(peer)
        self._ending.add(peer)
        self._report_ended()

    def leave(self, peer: bytes, kept_ticks: int = _KEPT_TICKS) -> None:
        """End a trainer's workers, and its use of its job."""
        self._group.remove(peer)
        if job := self._by_trainer.pop(peer, None):
            del job.trainers[peer]
            job.unanswered.discard(peer)
            job.ticks_left = kept_ticks
            if job.program.upload and job.program.upload.peer == peer:
                job.program.upload = None
                self._advance(job.program)

    def tick(self) -> None:
        for job in self._jobs():
            job.ticks_left -= 1
        self._release_unused()
        for program in self._programs:
            if upload := program.upload:
                upload.tick()
                # A suspended trainer must not hold up the other ranks.
                if upload.silent_ticks > program.patience and len(self._waiting(program)) > 1:
                    program.upload, program.patience = None, 2 * program.patience
                    program.stalls[upload.peer] += 1
                    self._advance(program)

    def handle_events(self) -> None:
        """Act on what the runner's processes have reported."""
        while self._runner.events:
            sender, event = self._runner.events.pop(0)
            name = event.name if isinstance(event, Exit) else sender
            program = next((each for each in self._programs if each.name == name), None)
            job = next((each for each in self._jobs() if each.template == name), None)
            if isinstance(event, Stored) and program:
                program.unstored -= 1
                self._ask_for_pieces(program)
            elif isinstance(event, Loaded) and job and job.workers_from:
                logger.info(
                    "%s job %s", "failed to load" if event.has_failed else "loaded", job.label
                )
                job.loaded, self.has_freed_memory = event, True
                for peer in filter(self._group.__contains__, job.trainers):
                    self._group.launch_with(peer, *job.workers_from)
                job.unanswered.update(job.trainers)
                self._advance(job.program)
            elif isinstance(event, Exit) and program:
                self._restart(event, program, program.jobs)
            elif isinstance(event, Exit) and job:
                self._restart(event, None, [job])
            elif isinstance(event, Exit) and name in self._group.dispatcher.workers:
                self.outbox += self._group.handle_exit(event)
                self._release_unused()
            self._report_ended()

    def _report_ended(self) -> None:
        if self._ending:
            ended = self._ending - self._group.clients_with_retired_workers()
            self.outbox += ((peer, Ended()) for peer in ended)
            self._ending -= ended

    def _lasting_bytes(self) -> int:
        """Return what the pool will hold once all the ranks have moved on to their next jobs."""
        return _size_of([job for job in self._jobs() if not job.has_successor])

    def _jobs(self) -> list[_Job]:
        return [job for program in self._programs for job in program.jobs]

    def _find_or_add(self, request: Open, previous: _Job | None) -> _Job:
        outline = Outline.unpack(request.outline)
        for program in self._programs:
            is_in_use = any(job.trainers for job in program.jobs)
            is_same = (program.key, program.hash_seed) == (outline.program.key, request.hash_seed)
            if is_same and (is_in_use or request.process in program.processes):
                break
        else:
            self._programs.append(program := _Program(outline.program.key, request.hash_seed))
            self._runner.start_program(program.name, program.hash_seed)
        for job in program.jobs:
            # A job that failed to load is tried again, as the cause may have been put right.
            if job.outline == outline and not (job.loaded and job.loaded.has_failed):
                return job
        label = new_hash(request.outline).hexdigest()[:8]
        blocks = {part for job in program.jobs for part in job.outline.pickle}
        keeps_pickle = not blocks.isdisjoint(outline.pickle)
        program.jobs.append(
            job := _Job(label, outline, program, previous in program.jobs, keeps_pickle)
        )
        return job

    def _advance(self, program: _Program) -> None:
        """Load the jobs whose parts are complete, and go on fetching the parts of another."""
        for job in program.jobs:
            if job.trainers and not job.template and not self._missing_parts(job):
                job.template, setup = new_name(), next(iter(job.trainers.values())).setup
                is_alone = sum(bool(other.trainers) for other in program.jobs) == 1
                request = StartTemplate(
                    job.template, job.outline, setup, is_alone or job.is_successor
                )
                job.workers_from = self._runner.start_template(program.name, request)
            while job.template and job.unanswered:
                peer = job.unanswered.pop()
                opened = Opened(job.trainers[peer].number, bool(job.loaded), self._share(peer))
                self.outbox.append((peer, opened))
        self._drop_unneeded_parts(program)
        if program.upload is None and (peers := self._waiting(program)):
            peer = min(peers, key=program.stalls.__getitem__)
            program.upload = Upload(peer, self._missing_parts(self._by_trainer[peer]))
        self._ask_for_pieces(program)

    def _waiting(self, program: _Program) -> list[bytes]:
        """Return the trainers that can send parts which the program lacks."""
        jobs = (job for job in program.jobs if not job.template)
        return [peer for job in jobs for peer in job.trainers]

    def _missing_parts(self, job: _Job) -> list[Part]:
        return [part for part in job.outline.parts if not job.program.parts.get(part.key)]

    def _ask_for_pieces(self, program: _Program) -> None:
        if upload := program.upload:
            self.outbox += ((upload.peer, need) for need in upload.requests(program.unstored))

    def _drop_unneeded_parts(self, program: _Program) -> None:
        unneeded = set(program.parts)
        for job in program.jobs:
            needs_all = job.keeps_pickle or not job.template
            parts = job.outline.parts if needs_all else job.outline._replace(pickle=()).parts
            unneeded.difference_update(key for key, _ in parts)
        if unneeded:
            self._runner.request(program.name, DropParts(list(unneeded)))
            program.parts = {
                key: done for key, done in program.parts.items() if key not in unneeded
            }

    def _decline(self, job: _Job, peers: list[bytes], reason: str) -> None:
        logger.warning("declined job %s: this pool %s", job.label, reason)
        for peer in peers:
            self.outbox.append((peer, Declined(job.trainers[peer].number, reason)))
            self.leave(peer, kept_ticks=0)
        self._release_unused()

    def _restart(self, exit: Exit, program: _Program | None, jobs: list[_Job]) -> None:
        """Act on the death of a program process, or else of the template of the one job."""
        cause = f"process {exit.pid} {exit.describe()}"
        cause += f". Its stack:\n{exit.stack}" if exit.stack else "."
        logger.warning("a job's %s", cause)
        owner, unloaded = jobs[0].program, [job for job in jobs if not job.loaded]
        for job in jobs:
            self._end_template(job, f"the dataset's {cause}")
        if program is not None:
            self._runner.end_program(program.name)
            program.name, program.parts, program.upload, program.unstored = new_name(), {}, None, 0
            self._runner.start_program(program.name, program.hash_seed)
        for job in unloaded:
            self._decline(job, list(job.trainers), f"could not load the dataset, because {cause}")
        if owner in self._programs:
            self._advance(owner)

    def _end_template(self, job: _Job, cause: str) -> None:
        if job.workers_from:
            self._runner.end_template(job.program.name, job.template)
            self.outbox += self._group.lose_launcher(job.workers_from[0], cause)
        job.template, job.workers_from, job.loaded = b"", None, None

    def _release_unused(self, make_room: bool = False) -> None:
        """Release the jobs that have no trainer, once their time is up and their workers gone."""
        for job in self._jobs():
            if job.trainers or (job.ticks_left > 0 and not make_room):
                continue
            has_workers = job.workers_from and self._group.uses(job.workers_from[0])
            if has_workers and job.ticks_left > -_KEPT_TICKS and not make_room:
                continue
            logger.info("released job %s", job.label)
            self._end_template(job, "")
            job.program.jobs.remove(job)
            self.has_freed_memory = True
            if job.program.jobs:
                self._drop_unneeded_parts(job.program)
            else:
                self._programs.remove(job.program)
                self._runner.end_program(job.program.name)


def _size_of(jobs: list[_Job]) -> int:
    """Return the size of the arrays, and of each job's pickle in place of its other objects."""
    arrays = {(job.program, part) for job in jobs for part in job.outline.arrays}
    pickles = (part.size * (1 + job.keeps_pickle) for job in jobs for part in job.outline.pickle)
    return sum(part.size for _, part in arrays) + sum(pickles)
