// The interfaces through which torch learns that it has CUDA devices. Autograd gives each one a thread.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "memory.h"

namespace simulated {

class DeviceGuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }

  c10::Device getDevice() const override { return gpu(); }
  void setDevice(c10::Device device) const override { current_device = checked_index(device.index()); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override { return stream_on(device, ++last_stream_id_); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = getStream(stream.device());
    current_stream_ids[stream.device_index()] = stream.id();
    return previous;
  }

  // An event is the stream that it was last recorded on.
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new c10::Stream(stream)), 0);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<c10::Stream*>(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream& stream) const override { return !collectives.holds_up(stream); }

  void synchronizeEvent(void* event) const override {
    if (event) synchronize(*static_cast<c10::Stream*>(event), /*for_event=*/true);
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(std::nullopt); }

 private:
  static inline std::atomic<c10::StreamId> last_stream_id_{0};
};

class Hooks final : public at::CUDAHooksInterface {
 public:
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasCUDA() const override { return device_count > 0; }
  int getNumGPUs() const override { return device_count; }
  c10::DeviceIndex deviceCount() const override { return device_count; }

  c10::DeviceIndex getCurrentDevice() const override { return simulated::current_device; }
  c10::DeviceIndex current_device() const override { return simulated::current_device; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return accounts[index].allocations > 0; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return generator_of(checked_index(index));
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }

  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override { return PinnedAllocator::owns(address); }
};

// DDP asks for a timer for its device.
class ReducerTimer final : public c10d::Timer {
 public:
  explicit ReducerTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return {}; }
};

REGISTER_ALLOCATOR(c10::kCUDA, &device_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, DeviceGuardImpl);

}  // namespace simulated

namespace at {
// ATen creates the entry of this name once, on first use, which comes during `import torch`.
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, simulated::Hooks);
}  // namespace at

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, simulated::ReducerTimer);
}  // namespace c10d
