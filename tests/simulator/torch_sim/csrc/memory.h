// Device memory, pinned memory, and the detector of races on them.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <bit>
#include <map>
#include <set>

#include "timeline.h"

namespace sim {

// Fills memory that has no values yet. It reads as NaN in every floating-point dtype.
constexpr int kPoison = 0xFF;

inline char* poisoned(size_t nbytes) {
  constexpr size_t alignment = 512;
  void* data = aligned_alloc(alignment, (nbytes / alignment + 1) * alignment);
  TORCH_CHECK_WITH(OutOfMemoryError, data, "sim: cannot allocate ", nbytes, " bytes");
  return static_cast<char*>(memset(data, kPoison, nbytes));
}

struct Access {
  const char* begin;
  const char* end;
  StreamId stream;
  int64_t time;
  bool writes;
  std::string op;
};

struct Block {
  size_t nbytes;
  c10::DeviceIndex device;
  StreamId stream;                // The one that it was allocated on, and goes back to.
  std::set<StreamId> recorded;    // By record_stream.
  std::vector<Access> accesses;
};

// The entry of `blocks` that has this address, or null.
template <class Blocks>
auto* containing(Blocks& blocks, const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  auto after = blocks.upper_bound(address);
  auto* entry = after == blocks.begin() ? nullptr : &*std::prev(after);
  return entry && address < entry->first + entry->second.nbytes ? &entry->second : nullptr;
}

// Follows the rules of CUDA's caching allocator, though it caches nothing.
struct DeviceMemory : c10::DeviceAllocator {
  std::map<const char*, Block> blocks;
  std::array<c10::CachingDeviceAllocator::DeviceStats, kMaxDevices> stats;

  c10::CachingAllocator::Stat& allocated(c10::DeviceIndex device) {
    return stats[device].allocated_bytes[0];
  }

  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(kSim, current_device);
    if (!nbytes) return {nullptr, nullptr, &release, device};
    char* data = poisoned(nbytes);
    StreamId stream = current_stream(device);
    Lock lock(mutex);
    // The allocator may hand out memory that earlier work on this stream is still using.
    Access earlier{data, data + nbytes, stream, clock_of(stream)[stream], true, "its last owner"};
    blocks[data] = {nbytes, current_device, stream, {}, {earlier}};
    allocated(current_device).increase(nbytes);
    return {data, data, &release, device};
  }

  static void release(void* data);

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock(mutex);
    // As on CUDA, this does nothing for a storage that only points into another's memory.
    if (pointer.get_deleter() == &release && pointer.get()) {
      containing(blocks, pointer.get())->recorded.insert(stream.id());
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock(mutex);
    stats[device].reserved_bytes = stats[device].allocated_bytes;
    return stats[device];
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock(mutex);
    allocated(device).reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex) override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
};
inline DeviceMemory& memory = *new DeviceMemory;

// The block's own stream may reuse it as soon as the recorded streams have done their work so far.
// So one of those streams must have waited for each use.
inline void DeviceMemory::release(void* data) {
  if (!data) return;
  Lock lock(mutex);
  Block block = std::move(memory.blocks.extract(static_cast<char*>(data)).mapped());
  block.recorded.insert(block.stream);
  for (auto& access : block.accesses) {
    auto has_waited = [&](StreamId stream) { return clock_of(stream)[access.stream] >= access.time; };
    if (std::none_of(block.recorded.begin(), block.recorded.end(), has_waited)) {
      report_race(c10::str("memory is freed on stream ", block.stream, " during ", access.op,
                           " on stream ", access.stream));
    }
  }
  memory.allocated(block.device).decrease(block.nbytes);
  free(memset(data, kPoison, block.nbytes));
}

// Notes that `op` uses a tensor on `stream`, and reports earlier uses that it may overlap with.
inline void touch(const Tensor& tensor, bool writes, StreamId stream, const std::string& op) {
  if (!tensor.defined() || tensor.device().type() != kSim || !tensor.has_storage()) return;
  if (!tensor.numel()) return;
  auto* base = static_cast<const char*>(tensor.storage().data());
  const char* begin = base + tensor.storage_offset() * tensor.itemsize();
  const char* end =
      begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  Lock lock(mutex);
  Block* block = containing(memory.blocks, begin);
  TORCH_CHECK(block, "sim: illegal memory access in ", op);
  Clock& clock = clock_of(stream);
  int64_t time = ++clock[stream];
  for (auto& other : block->accesses) {
    bool overlaps = other.begin < end && begin < other.end;
    if (overlaps && (writes || other.writes) && clock[other.stream] < other.time) {
      report_race(c10::str(op, " on stream ", stream, " races with ", other.op, " on stream ",
                           other.stream));
    }
  }
  // What races with an access that this one covers also races with this one.
  std::erase_if(block->accesses, [&](const Access& other) {
    bool covers = other.stream == stream && begin <= other.begin && other.end <= end;
    return (covers && (writes || !other.writes)) || timeline.host[other.stream] >= other.time;
  });
  block->accesses.push_back({begin, end, stream, time, writes, op});
}

// The same memory, as a CPU tensor.
inline Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto* base = static_cast<char*>(tensor.storage().mutable_data());
  Tensor host = tensor.numel()
      ? at::from_blob(base + tensor.storage_offset() * tensor.itemsize(), tensor.sizes(),
                      tensor.strides(), at::TensorOptions(tensor.dtype()).device(c10::kCPU))
      : Tensor(at::detail::empty_cpu(tensor.sizes(), tensor.scalar_type()));
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

// Counts as CUDA's host allocator does: sizes are rounded up to a power of two, and a freed block
// stays pinned, to serve only requests of its own size.
struct PinnedMemory : c10::Allocator {
  struct Block {
    size_t nbytes;
  };
  std::map<const char*, Block> blocks;
  std::map<size_t, int64_t> cached;  // How many freed blocks there are of each size.
  int64_t reserved = 0;

  c10::DataPtr allocate(size_t nbytes) override {
    size_t rounded = std::bit_ceil(nbytes);
    char* data = poisoned(rounded);
    Lock lock(mutex);
    blocks[data] = {rounded};
    if (cached[rounded]) {
      --cached[rounded];
    } else {
      reserved += rounded;
    }
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  static void release(void* data);

  bool has(const void* pointer) {
    Lock lock(mutex);
    return containing(blocks, pointer);
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    memcpy(to, from, nbytes);
  }
};
inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline void PinnedMemory::release(void* data) {
  Lock lock(mutex);
  ++pinned_memory.cached[pinned_memory.blocks.extract(static_cast<char*>(data)).mapped().nbytes];
  free(data);
}

inline void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr data = memory.allocate(nbytes);
  if (storage.data() && nbytes) {
    memcpy(data.get(), storage.data(), std::min(nbytes, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(nbytes);
}

}  // namespace sim
