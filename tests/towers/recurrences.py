"""The recurrent towers' window, and torch's recurrent nets by their equations."""

import torch


def window(row, length, block):
    """The last `length` events, less those before the next multiple of `block`."""
    first = max(0, len(row.events) - length)
    while first % block:
        first += 1
    return slice(first, None)


def states(net, events):
    """[T + 1, D]: zero, then the state after each event."""
    h = c = events.new_zeros(net.hidden_size)
    found = [h]
    for event in events:
        x, y = net.weight_ih_l0 @ event + net.bias_ih_l0, net.weight_hh_l0 @ h + net.bias_hh_l0
        if isinstance(net, torch.nn.LSTM):
            i, f, g, o = (x + y).chunk(4)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        else:
            reset, keep, _ = (x + y).sigmoid().chunk(3)
            h = keep * h + (1 - keep) * (x.chunk(3)[2] + reset * y.chunk(3)[2]).tanh()
        found.append(h)
    return torch.stack(found)
