// A backend that behaves as NCCL's does. Gloo moves the bytes.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device.h"

namespace sim {

using Tensors = std::vector<Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// As WorkNCCL: a wait only orders the current stream, the inputs are kept until then, and the
// outputs for as long as the Work lives.
struct Work : c10d::Work {
  Tensors inputs;
  Tensors outputs;
  Mark end;
  c10::Device device{kSim};
  WorkPtr transfer;  // Of a send or a receive, which cannot finish before its peer has started.

  bool isCompleted() override { return end.is_done(); }
  Tensors result() override { return outputs; }

  bool wait(std::chrono::milliseconds timeout) override {
    if (transfer) std::exchange(transfer, {})->wait();
    stream_waits(current_stream(device), end.clock);
    if (timeout != kNoTimeout) host_waits(end.clock);
    inputs.clear();
    return true;
  }

  // For DDP, which chains callbacks.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(outputs);
    return future;
  }
};

// What NCCL's options have that a library should set or pass on.
struct Options : c10d::Backend::Options {
  bool is_high_priority_stream = false;
  int64_t max_ctas = 0;

  Options() : c10d::Backend::Options("simccl") {}
};

// NCCL makes a communicator, which takes memory, at a group's first collective on each device.
struct Communicator {
  std::string group;
  c10::intrusive_ptr<Options> options;
};
inline auto& communicators = *new std::vector<Communicator>;

class Backend : public c10d::Backend {
 public:
  const std::optional<c10::intrusive_ptr<sim::Options>> options;

  // Without options it stands for gloo's support of CUDA tensors, whose ranks may share a card.
  Backend(c10::intrusive_ptr<c10d::Backend> gloo, std::optional<c10::intrusive_ptr<sim::Options>> own)
      : c10d::Backend(gloo->getRank(), gloo->getSize()), options(own), gloo_(gloo) {}

  const std::string getBackendName() const override { return "simccl"; }
  void setSequenceNumberForGroup() override {}

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& how) override {
    return collective("a broadcast", tensors, tensors, how.asyncOp, [&](Tensors&, Tensors& out) {
      gloo_->broadcast(out, how)->wait();
    });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& how) override {
    return collective("an all-reduce", tensors, tensors, how.asyncOp, [&](Tensors&, Tensors& out) {
      for (auto& tensor : out) {
        Tensors one{tensor};
        gloo_->allreduce(one, how)->wait();
      }
    });
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& how) override {
    return allreduce(tensors, how);
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& how) override {
    TORCH_CHECK(options, "gloo crashes on a coalesced all-gather of CUDA tensors");
    return allgather_each(outputs, inputs, how);
  }

  WorkPtr _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& how) override {
    return allgather_each({output}, {input}, how);
  }

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& how) override {
    return collective("an all-gather", inputs, outputs[0], how.asyncOp,
                      [&](Tensors& in, Tensors& out) {
                        std::vector<Tensors> lists{out};
                        gloo_->allgather(lists, in, how)->wait();
                      });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& how) override {
    return collective("a reduce-scatter", inputs, outputs, how.asyncOp,
                      [&](Tensors& in, Tensors& out) {
                        for (size_t i = 0; i < in.size(); ++i) {
                          Tensor whole = flat(in[i]), piece = flat(out[i]);
                          gloo_->_reduce_scatter_base(piece, whole, how)->wait();
                        }
                      });
  }

  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& how) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, how);
  }

  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& how) override {
    return collective("an all-to-all", {input}, {output}, how.asyncOp,
                      [&](Tensors& in, Tensors& out) {
                        gloo_->alltoall_base(out[0], in[0], output_splits, input_splits)->wait();
                      });
  }

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& how) override {
    return collective("a gather", inputs, at_root(outputs), how.asyncOp,
                      [&](Tensors& in, Tensors& out) {
                        std::vector<Tensors> lists(outputs.size(), out);
                        gloo_->gather(lists, in, how)->wait();
                      });
  }

  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& how) override {
    return collective("a scatter", at_root(inputs), outputs, how.asyncOp,
                      [&](Tensors& in, Tensors& out) {
                        std::vector<Tensors> lists(inputs.size(), in);
                        gloo_->scatter(out, lists, how)->wait();
                      });
  }

  WorkPtr send(Tensors& tensors, int peer, int) override {
    TORCH_CHECK(options, "gloo does not send CUDA tensors");
    auto work = enqueue("a send", tensors, {}, true);
    Tensors copy{on_host(tensors[0]).clone()};
    work->transfer = gloo_->send(copy, peer, 0);
    return work;
  }

  WorkPtr recv(Tensors& tensors, int peer, int) override {
    auto work = enqueue("a receive", {}, tensors, true);
    Tensors host{on_host(tensors[0])};
    work->transfer = gloo_->recv(host, peer, 0);
    return work;
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override {
    host_waits(now(current_streams[current_device]));
    return gloo_->barrier();
  }

 private:
  c10::intrusive_ptr<c10d::Backend> gloo_;
  StreamId stream_ = new_stream();
  std::set<c10::DeviceIndex> connected_;

  static Tensor flat(const Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }
  static Tensors at_root(const std::vector<Tensors>& lists) {
    return lists.empty() ? Tensors{} : lists[0];
  }

  WorkPtr allgather_each(const Tensors& outputs, const Tensors& inputs,
                         const c10d::AllgatherOptions& how) {
    return collective("an all-gather", inputs, outputs, how.asyncOp, [&](Tensors& in, Tensors& out) {
      for (size_t i = 0; i < in.size(); ++i) {
        Tensor piece = flat(in[i]), whole = flat(out[i]);
        gloo_->_allgather_base(whole, piece, how)->wait();
      }
    });
  }

  void connect(c10::DeviceIndex device) {
    if (!options || connected_.count(device)) return;
    Tensor own = at::detail::empty_cpu({1}, c10::kLong);
    Tensor cards = at::detail::empty_cpu({getSize()}, c10::kLong);
    gloo_->_allgather_base(cards, own.fill_(visible_cards()[device]))->wait();
    std::set<int64_t> distinct(cards.data_ptr<int64_t>(), cards.data_ptr<int64_t>() + getSize());
    TORCH_CHECK_WITH(DistBackendError, distinct.size() == size_t(getSize()),
                     "simccl: Duplicate GPU detected");
    connected_.insert(device);
    Lock lock(mutex);
    communicators.push_back({getGroupUid(), *options});
  }

  // An asynchronous operation runs on the backend's own stream, after the current one's work so far.
  c10::intrusive_ptr<sim::Work> enqueue(const char* op, const Tensors& inputs,
                                        const Tensors& outputs, bool is_async) {
    auto work = c10::make_intrusive<sim::Work>();
    work->device = (inputs.empty() ? outputs : inputs)[0].device();
    StreamId caller = current_stream(work->device), stream = is_async ? stream_ : caller;
    stream_waits(stream, now(caller));
    for (const Tensors* tensors : {&inputs, &outputs}) {
      for (auto& tensor : *tensors) {
        TORCH_CHECK_VALUE(tensor.device() == work->device && tensor.device().type() == kSim &&
                              tensor.is_non_overlapping_and_dense(),
                          "simccl: tensors must be on one device, and dense");
        touch(tensor, tensors == &outputs, stream, op);
      }
    }
    work->end = {now(stream)};
    work->inputs = inputs;
    work->outputs = outputs;
    return work;
  }

  // `exchange` gets CPU tensors: copies of the inputs, and the outputs' own memory.
  template <class Exchange>
  WorkPtr collective(const char* op, const Tensors& inputs, const Tensors& outputs, bool is_async,
                     Exchange exchange) {
    auto work = enqueue(op, inputs, outputs, is_async);
    connect(work->device.index());
    c10::InferenceMode as_gloos_threads(false);
    at::NoGradGuard no_grad;
    Tensors in, out;
    for (auto& tensor : inputs) in.push_back(on_host(tensor).clone());
    for (auto& tensor : outputs) out.push_back(on_host(tensor));
    exchange(in, out);
    return work;
  }
};

}  // namespace sim
