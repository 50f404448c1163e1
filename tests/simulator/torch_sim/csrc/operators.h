// Torch's operators on the device. Only allocation, views and copies are its own. All others run
// the CPU's kernel, after the checks that CUDA makes, and with their tensors noted for races.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "generator.h"
#include "memory.h"

namespace sim {

// While a CPU kernel stands in for the device's, its copies and allocations are not the program's.
inline thread_local bool in_kernel = false;

struct InKernel {
  bool before = std::exchange(in_kernel, true);
  ~InKernel() { in_kernel = before; }
};

// Allocation

using std::optional;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

inline Tensor empty(at::IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool> pinned,
                    optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &memory, kKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                            optional<at::ScalarType> dtype, optional<at::Layout>,
                            optional<at::Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &memory, kKeys,
                                           c10::dtype_or_default(dtype));
}

inline void grow_storage(const Tensor& tensor) {
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
}

inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef sizes,
                            optional<at::MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset,
                           at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  auto* inner = tensor.unsafeGetTensorImpl();
  inner->set_storage_keep_dtype(std::move(storage));
  inner->set_storage_offset(offset);
  if (strides.data()) {
    inner->set_sizes_and_strides(sizes, strides);
  } else {
    inner->set_sizes_contiguous(sizes);
  }
  grow_storage(tensor);
  return tensor;
}

inline void record_stream(Tensor& tensor, c10::Stream stream) {
  memory.recordStream(tensor.storage().data_ptr(), stream);
}

// Copies

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  bool is_download = target.is_cpu();
  StreamId stream = current_stream((is_download ? source : target).device());
  if (!in_kernel) {
    touch(source, false, stream, "a copy");
    touch(target, true, stream, "a copy");
  }
  on_host(target).copy_(on_host(source));
  const Tensor& host = is_download ? target : source;
  if (in_kernel || !host.is_cpu() || !host.numel()) return target;

  if (non_blocking && host.is_contiguous() && pinned_memory.has(host.data_ptr())) {
    Tensor values = host.detach().clone();
    if (is_download) memset(host.data_ptr(), kPoison, host.nbytes());
    Lock lock(mutex);
    timeline.pending.push_back(
        {stream, clock_of(stream)[stream], host.detach(), values, is_download});
  } else if (!non_blocking || is_download) {
    host_waits(now(stream));
  }
  return target;
}

inline Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return copy_from(source, target, false);
}

inline at::Scalar item(const Tensor& tensor) {
  StreamId stream = current_stream(tensor.device());
  touch(tensor, false, stream, "item");
  host_waits(now(stream));
  return on_host(tensor).item();
}

// All other operators

inline std::vector<Tensor> tensors_in(const c10::IValue& value) {
  std::vector<Tensor> found;
  auto add = [&](const c10::IValue& each) {
    if (each.isTensor() && each.toTensor().defined()) found.push_back(each.toTensor());
  };
  add(value);
  if (value.isList()) std::ranges::for_each(value.toListRef(), add);
  return found;
}

// Scalars may stay on the CPU, and so may the indices of `tensor[indices]`.
inline c10::Device common_device(const c10::FunctionSchema& schema,
                                 c10::ArrayRef<c10::IValue> arguments) {
  optional<c10::Device> common;
  for (size_t i = 0; i < arguments.size(); ++i) {
    bool are_indices = schema.arguments()[i].name() == "indices" && arguments[i].isList();
    for (auto& tensor : tensors_in(arguments[i])) {
      if (tensor.is_cpu() && (!tensor.dim() || are_indices)) continue;
      TORCH_CHECK(common.value_or(tensor.device()) == tensor.device(),
                  "Expected all tensors to be on the same device, but found ", *common, " and ",
                  tensor.device(), " in ", schema.name());
      common = tensor.device();
    }
  }
  return common.value_or(c10::Device(kSim, current_device));
}

// Whether the host has to read values, for a result or for its shape.
inline bool needs_values(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.schema().name() == "aten::index") {
    auto is_mask = [](const Tensor& index) { return index.scalar_type() == c10::kBool; };
    return std::ranges::any_of(tensors_in(arguments[1]), is_mask);
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (in_kernel) return at::native::cpu_fallback(op, stack);
  const c10::FunctionSchema& schema = op.schema();
  auto arguments = torch::jit::last(*stack, schema.arguments().size());
  c10::Device device = common_device(schema, arguments);
  StreamId stream = current_stream(device);
  bool waits = needs_values(op, arguments);

  at::Generator generator = default_generator(device.index());
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    for (auto& tensor : tensors_in(arguments[i])) {
      touch(tensor, alias && alias->isWrite(), stream, schema.name());
    }
    if (arguments[i].isGenerator()) {
      generator = std::exchange(torch::jit::peek(*stack, i, arguments.size()), {}).toGenerator();
    }
  }
  {
    InKernel inside;
    optional<DrawingFor> drawing;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace(generator);
    at::native::cpu_fallback(op, stack);
  }
  for (auto& result : torch::jit::last(*stack, schema.returns().size())) {
    for (auto& tensor : tensors_in(result)) touch(tensor, true, stream, schema.name());
  }
  if (waits) host_waits(now(stream));
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", item);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// Autocast leaves alone the operators that `kernels.py` has no rule for.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace sim
