"""The order in which prompts get their tokens: by priority, and then the shortest first, within a bound.

A turn is a time on a clock that counts the tokens of all steps, so the order is repeatable. A prompt's length is what
it has to compute, without its prefix hits. Later arrivals get later turns, so none starves.
"""

from monoserve.scheduler.sequence import Sequence, Turn

# A waiting prompt's turn comes this many times its length after its arrival. So a new prompt passes a running prefill
# that has this many times more left to do, which that prefill hardly notices.
PATIENCE = 16


def waiting_turn(sequence: Sequence, length: int, block_size: int) -> Turn:
    """Only whole blocks count, so that prompts of like length keep their order."""
    return _turn_after(sequence, PATIENCE * (length - length % block_size))


def running_turn(sequence: Sequence) -> Turn:
    """Returns the time at which a prefill would end if nobody had passed it, or its turn in the queue if earlier."""
    return min(_turn_after(sequence, sequence.num_pending), sequence.turn)


def following_turn(sequence: Sequence, leader: Sequence, num_own: int, block_size: int) -> Turn:
    """Returns the turn of a waiting sequence that leaves all but `num_own` tokens to a leader.

    That is right behind a waiting leader, unless the sequence came too late for that or has too much of its own.
    """
    own = waiting_turn(sequence, num_own, block_size)
    priority, time, group, _ = leader.turn
    return own if leader.row >= 0 else max((priority, time, group, sequence.order[1]), own)


def end_of_group(turn: Turn) -> Turn:
    """Returns the first turn after this one and all that are right behind it."""
    priority, time, group, _ = turn
    return priority, time, group + 1, 0


def _turn_after(sequence: Sequence, num_tokens: int) -> Turn:
    priority, arrival = sequence.order
    return priority, sequence.waits_since + num_tokens, arrival, arrival
