// Random numbers. As on CUDA, each device has a generator whose state is a seed and an offset.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include "timeline.h"

namespace sim {

struct Generator : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  } state;

  explicit Generator(c10::DeviceIndex device)
      : GeneratorImpl({kSim, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state.seed;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(&state, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    memcpy(bytes.data_ptr(), &state, sizeof(State));
    return bytes.getIntrusivePtr();
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->state = state;
    return copy;
  }

  // The seed for one operation's draws. The CPU's generator reads only its lower 32 bits.
  uint64_t next_seed() {
    uint64_t mixed = (state.seed * 0x9E3779B97F4A7C15 + state.offset) * 0xBF58476D1CE4E5B9;
    state.offset += 4;
    return mixed >> 32;
  }
};

inline const at::Generator& default_generator(c10::DeviceIndex device) {
  static auto& generators = *new std::array<at::Generator, kMaxDevices>;
  Lock lock(mutex);
  if (!generators[device].defined()) generators[device] = at::make_generator<Generator>(device);
  return generators[device];
}

// While this lives, CPU kernels draw for the device's generator. The CPU's own is left as it was.
class DrawingFor {
 public:
  explicit DrawingFor(at::Generator generator) : before_(cpu_.get_state()) {
    TORCH_CHECK(generator.device().type() == kSim,
                "Expected a 'sim' device type for generator but found '", generator.device(), "'");
    cpu_.set_current_seed(generator.get<Generator>()->next_seed());
  }
  ~DrawingFor() { cpu_.set_state(before_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  Tensor before_;
};

}  // namespace sim
