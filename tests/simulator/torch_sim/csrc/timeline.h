// What has happened before what, on the simulated streams.
//
// Every operation computes its values at once. Its time is kept apart from that, in vector clocks,
// and the device counts as being as late as it may be: work is done only once something has waited
// for it.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <mutex>
#include <string>
#include <vector>

namespace sim {

using at::Tensor;
using c10::StreamId;

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 16;

// One lock guards all of the simulator's state. That state is never destroyed, since tensors are
// still freed while the process exits.
inline std::recursive_mutex& mutex = *new std::recursive_mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

// As on CUDA, each thread has a current device, and a current stream on each device.
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local std::array<StreamId, kMaxDevices> current_streams{};

inline c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : current_device;
}

inline StreamId current_stream(c10::Device device) { return current_streams[index_of(device)]; }

// For each stream, how many of its operations are known to be done.
class Clock {
 public:
  int64_t& operator[](StreamId stream) {
    if (counts_.size() <= size_t(stream)) counts_.resize(stream + 1);
    return counts_[stream];
  }

  void join(const Clock& other) {
    for (size_t stream = 0; stream < other.counts_.size(); ++stream) {
      (*this)[stream] = std::max((*this)[stream], other.counts_[stream]);
    }
  }

  bool has_passed(const Clock& other) {
    for (size_t stream = 0; stream < other.counts_.size(); ++stream) {
      if ((*this)[stream] < other.counts_[stream]) return false;
    }
    return true;
  }

 private:
  std::vector<int64_t> counts_;
};

// A non-blocking copy to or from pinned memory, which the host has not yet waited for.
struct PendingCopy {
  StreamId stream;
  int64_t time;
  Tensor pinned;
  Tensor values;
  bool is_download;
};

struct Timeline {
  std::vector<Clock> streams{1};  // Stream 0 is the default one.
  Clock host;
  std::vector<PendingCopy> pending;
  std::vector<std::string> races;
  int64_t host_waits = 0;
};
inline Timeline& timeline = *new Timeline;

inline StreamId new_stream() {
  Lock lock(mutex);
  timeline.streams.emplace_back();
  return timeline.streams.size() - 1;
}

// Work that is queued now comes after all that the host has waited for. Hold the lock.
inline Clock& clock_of(StreamId stream) {
  timeline.streams[stream].join(timeline.host);
  return timeline.streams[stream];
}

inline Clock now(StreamId stream) {
  Lock lock(mutex);
  return clock_of(stream);
}

inline void stream_waits(StreamId stream, const Clock& until) {
  Lock lock(mutex);
  clock_of(stream).join(until);
}

inline void report_race(std::string text) {
  Lock lock(mutex);
  timeline.races.push_back(std::move(text));
}

// The host learns that this work is done, and with it the copies that were part of it.
inline void host_learns(const Clock& done) {
  std::vector<PendingCopy> landed;  // Freed outside the lock, since that may run Python.
  Lock lock(mutex);
  timeline.host.join(done);
  for (auto& copy : std::exchange(timeline.pending, {})) {
    (timeline.host[copy.stream] >= copy.time ? landed : timeline.pending).push_back(std::move(copy));
  }
  for (auto& [stream, time, pinned, values, is_download] : landed) {
    if (is_download) {
      memcpy(pinned.data_ptr(), values.data_ptr(), values.nbytes());
    } else if (memcmp(pinned.data_ptr(), values.data_ptr(), values.nbytes())) {
      report_race("the host changed pinned memory during its upload");
    }
  }
}

inline void host_waits(const Clock& until) {
  host_learns(until);
  Lock lock(mutex);
  ++timeline.host_waits;
}

// A place in a stream, as an event or a collective's end marks it.
struct Mark {
  Clock clock;
  std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();

  // Polling has to end some time, so the device catches up on its own after two seconds.
  bool is_done() const {
    if (std::chrono::steady_clock::now() - made > std::chrono::seconds(2)) host_learns(clock);
    Lock lock(mutex);
    return timeline.host.has_passed(clock);
  }
};

}  // namespace sim
