// When the host waits. Kernels run at once, so the only work that can be outstanding is a collective.
#pragma once

#include <Python.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>

#include "devices.h"

namespace simulated {

// Keeps the simulator's own CPU ops away from autograd and from any TorchDispatchMode.
struct Unobserved {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  c10::impl::ExcludeDispatchKeyGuard below_python{c10::python_ks};
};

// Other threads, such as a watchdog, must run while this one waits for its peers.
struct WithoutGil {
  PyThreadState* state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  ~WithoutGil() noexcept(false) {
    if (state) PyEval_RestoreThread(state);
  }
};

// A collective that has been started, and whose result is not yet in the device's memory.
struct Pending {
  std::vector<const c10::StorageImpl*> outputs;
  std::vector<c10::Stream> waiting_streams;
  std::function<bool()> has_arrived;
  std::function<void()> finish;
  std::mutex finishing;
};

class PendingCollectives {
 public:
  void add(std::shared_ptr<Pending> pending) {
    std::lock_guard<std::mutex> lock(mutex_);
    all_.push_back(std::move(pending));
  }

  void hold_up(c10::Stream stream, Pending& pending) {
    std::lock_guard<std::mutex> lock(mutex_);
    pending.waiting_streams.push_back(stream);
  }

  bool holds_up(c10::Stream stream) {
    std::lock_guard<std::mutex> lock(mutex_);
    return std::ranges::any_of(all_, [&](auto& p) { return contains(p->waiting_streams, stream) && !p->has_arrived(); });
  }

  void finish_writes_to(const c10::Storage& storage) {
    finish_if([&](const Pending& p) { return contains(p.outputs, storage.unsafeGetStorageImpl()); });
  }
  void finish_on(c10::Stream stream) {
    finish_if([&](const Pending& p) { return contains(p.waiting_streams, stream); });
  }
  void finish_all() {
    finish_if([](const Pending&) { return true; });
  }

 private:
  template <class Items, class Item>
  static bool contains(const Items& items, const Item& item) {
    return std::find(items.begin(), items.end(), item) != items.end();
  }

  void finish_if(const std::function<bool(const Pending&)>& is_needed) {
    std::vector<std::shared_ptr<Pending>> needed;
    {
      std::lock_guard<std::mutex> lock(mutex_);
      std::copy_if(all_.begin(), all_.end(), std::back_inserter(needed), [&](auto& p) { return is_needed(*p); });
    }
    for (auto& pending : needed) finish(pending);
  }

  // The entry stays listed during the wait, so that a second thread that needs it waits too.
  void finish(const std::shared_ptr<Pending>& pending) {
    std::exception_ptr failure;
    std::function<void()> action;
    {
      WithoutGil released;
      Unobserved unobserved;
      std::lock_guard<std::mutex> finishing(pending->finishing);
      action.swap(pending->finish);
      try {
        if (action) action();
      } catch (...) {
        failure = std::current_exception();
      }
      std::lock_guard<std::mutex> lock(mutex_);
      std::erase(all_, pending);
    }
    if (failure) std::rethrow_exception(failure);
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Pending>> all_;
};

// It is never destroyed, because tensors cannot be freed once Python has shut down.
inline PendingCollectives& collectives = *new PendingCollectives;

inline void launch() {
  device_assert.check_at_launch();
  launches.add();
}

// Waits for one stream, or for all. As in torch, the sync debug mode ignores a wait for an event.
inline void synchronize(std::optional<c10::Stream> stream, bool for_event = false) {
  if (!for_event) {
    TORCH_CHECK(sync_debug_mode != kRefuseSyncs, "called a synchronizing CUDA operation");
    if (sync_debug_mode == kWarnOfSyncs) TORCH_WARN("called a synchronizing CUDA operation");
  }
  syncs.add();
  stream ? collectives.finish_on(*stream) : collectives.finish_all();
  device_assert.check_at_sync();
}

}  // namespace simulated
