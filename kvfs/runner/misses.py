"""Says where a text parts from all that is stored, and why reuse stopped."""

from kvfs.engine.vocabulary import Vocabulary
from kvfs.runner.checkpoints import NEAR
from kvfs.runner.job import Cause, Job, Miss
from kvfs.runner.plan import Plan
from kvfs.store.keys import CHUNK_TOKENS, Kind, chunk_start
from kvfs.store.store import Loss, Store

QUOTED_TOKENS = 24


def explain(job: Job, plan: Plan, store: Store, vocabulary: Vocabulary) -> Miss | None:
    replays = plan.known - plan.resume > NEAR
    if plan.known >= len(job.chain) and not replays:
        return None
    cause = Loss.DAMAGE if job.met_damage else _loss(job, plan, store, replays)
    token = plan.known if plan.known < len(job.chain) else plan.resume
    text = vocabulary.text(job.chain.tokens[token : token + QUOTED_TOKENS])
    plain = Cause.MISSING_CHECKPOINT if replays else Cause.DIFFERENT_TEXT
    return Miss(token, text if job.request.quotable else "", str(cause or plain))


def _loss(job: Job, plan: Plan, store: Store, replays: bool) -> Loss | None:
    if not store.losses:
        return None
    chain, start = job.chain, chunk_start(plan.known)
    # The lost chunk may have been a short one, at the end of what this text used to be.
    ends = range(min(start + CHUNK_TOKENS, len(chain)), plan.known, -1)
    labels = [chain.label(Kind.CHUNK, start, end) for end in ends]
    labels += [chain.checkpoint(job.request.final)] if replays else []
    return next(filter(None, (store.losses.get(label.key) for label in labels)), None)
