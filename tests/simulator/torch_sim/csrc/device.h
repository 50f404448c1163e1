// The two interfaces through which torch reaches an accelerator's devices, streams and events.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "memory.h"

namespace sim {

// The numbers of the cards that this process sees, as CUDA_VISIBLE_DEVICES would list them.
inline std::vector<int> visible_cards() {
  const char* listed = getenv("SIM_VISIBLE_DEVICES");
  std::istringstream text(listed ? listed : "0,1,2,3,4,5,6,7");
  std::vector<int> cards;
  for (std::string card; std::getline(text, card, ',');) cards.push_back(std::stoi(card));
  return cards;
}

inline void synchronize() {
  Clock all;
  {
    Lock lock(mutex);
    for (auto& stream : timeline.streams) all.join(stream);
  }
  host_waits(all);
}

struct Streams : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  static Stream stream_on(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, Device(kSim, index_of(device)), id);
  }

  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return visible_cards().size(); }
  Device getDevice() const override { return {kSim, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_of(device);
  }
  void setDevice(Device device) const override {
    if (index_of(device) == current_device) return;
    TORCH_CHECK(device.index() < deviceCount(), "sim: invalid device ordinal ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_stream(device));
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_on(device, new_stream()); }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    Stream before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  bool queryStream(const Stream& stream) const override {
    host_learns(now(stream.id()));
    return true;
  }
  void synchronizeStream(const Stream& stream) const override { host_waits(now(stream.id())); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    memory.recordStream(pointer, stream);
  }

  // An event is null until it is first recorded.
  static Mark* mark_of(void* event) { return static_cast<Mark*>(event); }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    delete mark_of(std::exchange(*event, new Mark{now(stream.id())}));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete mark_of(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) stream_waits(stream.id(), mark_of(event)->clock);
  }
  bool queryEvent(void* event) const override { return !event || mark_of(event)->is_done(); }
  // Its work takes no time.
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 0; }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(mark_of(event)->clock);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Streams);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return pinned_memory.has(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }

  c10::Device getDeviceFromPtr(void* pointer) const override {
    Lock lock(mutex);
    Block* block = containing(memory.blocks, pointer);
    return {kSim, block ? block->device : current_device};
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device < 0 ? current_device : device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device < 0 ? current_device : device);
  }
};

}  // namespace sim
