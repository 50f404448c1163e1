"""What torch expects of an accelerator and the CPU has no kernel for, and what cuDNN would do."""

import functools

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")

# The most used of CUDA's rules for autocast.
_IN_LOW_PRECISION = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d"]
_IN_LOW_PRECISION += ["scaled_dot_product_attention"]
_IN_FP32 = ["layer_norm", "group_norm", "softmax.int", "log_softmax.int", "nll_loss", "mse_loss"]
_IN_FP32 += ["pow.Tensor_Scalar", "rsqrt", "exp", "log"]


def _autocast(name, get_dtype, *args, **kwargs):
    def cast(tensor):
        is_eligible = tensor.is_sim and tensor.is_floating_point() and tensor.itemsize < 8
        return tensor.to(get_dtype()) if is_eligible else tensor

    packet, _, overload = name.partition(".")
    key = torch._C.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return getattr(getattr(aten, packet), overload or "default")(*args, **kwargs)


def _through_cpu(operator, first, *args):
    results = operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, (first, *args)))
    return tree_map_only(torch.Tensor, lambda each: each.to(first.device), results)


def _convolution_backward(grad, x, weight, *settings):
    return _through_cpu(aten.convolution_backward, grad, x, weight, [grad.shape[1]], *settings)


def _batch_norm(x, weight, bias, mean, variance, *settings):
    """Its own schema does not say that it updates the running statistics."""
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *settings)
    return aten._native_batch_norm_legit(x, weight, bias, mean.data, variance.data, *settings)


def _histogram(values, *settings):
    """CUDA counts integers too."""
    return _through_cpu(aten.histc, values.double(), *settings).to(values.dtype)


def _can_swap_data(tensor, other):
    """So `Module.to` keeps the parameter objects, and their ties, as between the CPU and CUDA."""
    return all(each.layout == torch.strided and not each.is_meta for each in (tensor, other))


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    own = _biased(from_input, input_bias).chunk(3, 1)
    last = _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (own[0] + last[0]).sigmoid(), (own[1] + last[1]).sigmoid()
    return torch.lerp((own[2] + reset * last[2]).tanh(), hidden, keep), keep


def _flatten_parameters(rnn):
    """cuDNN copies an RNN's weights into one buffer, and points each at its place with `set_`."""
    weights = rnn._flat_weights
    if not all(isinstance(each, torch.Tensor) and each.is_sim for each in weights):
        return
    if len({each.data_ptr() for each in weights}) < len(weights):  # As DTensors have none.
        return
    with torch.no_grad():
        places = torch.cat([each.flatten() for each in weights]).split([e.numel() for e in weights])
        for weight, place in zip(weights, places, strict=True):
            weight.set_(place.view_as(weight))


def register():
    convolution = functools.partial(_through_cpu, aten.convolution)
    _library.impl("convolution_overrideable", convolution, "PrivateUse1")
    _library.impl("convolution_backward_overrideable", _convolution_backward, "PrivateUse1")
    _library.impl("native_batch_norm", _batch_norm, "PrivateUse1")
    _library.impl("histc", _histogram, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
        _library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    low = functools.partial(torch.get_autocast_dtype, "sim")
    for names, get_dtype in ((_IN_LOW_PRECISION, low), (_IN_FP32, lambda: torch.float32)):
        for name in names:
            _library.impl(
                name, functools.partial(_autocast, name, get_dtype), "AutocastPrivateUse1"
            )
    nn.RNNBase.flatten_parameters = _flatten_parameters
