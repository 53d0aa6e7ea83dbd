// A backend that behaves as NCCL does towards its caller, while gloo carries copies of the tensors.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory.h"

namespace simulated {

using Tensors = std::vector<Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

// Waiting holds up the current stream and never the host, and the future is complete from the start.
class NcclWork final : public c10d::Work {
 public:
  NcclWork(std::shared_ptr<Pending> pending, Tensors outputs, c10::Device device)
      : pending_(std::move(pending)), outputs_(std::move(outputs)), device_(device) {}

  bool wait(std::chrono::milliseconds = {}) override {
    collectives.hold_up(current_stream(device_), *pending_);
    return true;
  }
  bool isCompleted() override { return true; }
  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    future->markCompleted(outputs_);
    return future;
  }

 private:
  std::shared_ptr<Pending> pending_;
  Tensors outputs_;
  c10::Device device_;
};

// One call of the backend. Gloo works on copies, which reach the outputs when something needs them.
class Transfer {
 public:
  Transfer() { launch(); }

  Tensor send(const Tensor& tensor) { return copies_.emplace_back(checked_view(tensor).clone()); }
  Tensors send(const Tensors& tensors) {
    Tensors copies;
    for (const Tensor& tensor : tensors) copies.push_back(send(tensor));
    return copies;
  }

  // Returns a copy of `output` for gloo to fill.
  Tensor receive(const Tensor& output) { return receive(output, send(output)); }
  Tensor receive(const Tensor& output, const Tensor& source) {
    outputs_.push_back(output);
    deliveries_.emplace_back(checked_view(output), source);
    return source;
  }
  Tensors receive(const Tensors& outputs) {
    Tensors copies;
    for (const Tensor& output : outputs) copies.push_back(receive(output));
    return copies;
  }

  Transfer& add(WorkPointer work) {
    works_.push_back(std::move(work));
    return *this;
  }

  // A call that is not asynchronous runs on the current stream, and returns no Work.
  WorkPointer start(bool is_async) {
    auto pending = std::make_shared<Pending>();
    for (const Tensor& output : outputs_) pending->outputs.push_back(output.storage().unsafeGetStorageImpl());
    // Gloo's Works hold the copies, which must be freed once the collective has finished.
    std::vector<c10::weak_intrusive_ptr<c10d::Work>> watched(works_.begin(), works_.end());
    pending->has_arrived = [watched] {
      return std::ranges::all_of(watched, [](auto& weak) { auto work = weak.lock(); return !work || work->isCompleted(); });
    };
    pending->finish = [works = works_, deliveries = deliveries_, kept_alive = copies_] {
      for (auto& work : works) work->wait();
      for (auto& [target, source] : deliveries) target.copy_(source.reshape(target.sizes()));
    };
    collectives.add(pending);
    auto work = c10::make_intrusive<NcclWork>(pending, outputs_, device_);
    if (is_async) return work;
    work->wait();
    return nullptr;
  }

 private:
  Tensor checked_view(const Tensor& tensor) {
    TORCH_CHECK_VALUE(tensor.is_cuda() && !tensor.is_sparse(), "Tensors must be CUDA and dense");
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    device_ = tensor.device();
    return host_view(tensor);
  }

  Unobserved unobserved_;
  c10::Device device_ = gpu();
  Tensors outputs_, copies_;
  std::vector<std::pair<Tensor, Tensor>> deliveries_;
  std::vector<WorkPointer> works_;
};

class NcclBackend final : public c10d::Backend {
 public:
  explicit NcclBackend(c10::intrusive_ptr<c10d::Backend> gloo)
      : Backend(gloo->getRank(), gloo->getSize()), gloo_(std::move(gloo)) {}

  const std::string getBackendName() const override { return "nccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    Transfer transfer;
    Tensors copies = transfer.receive(tensors);
    return transfer.add(gloo_->broadcast(copies, options)).start(options.asyncOp);
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    Transfer transfer;
    for (const Tensor& copy : transfer.receive(tensors)) transfer.add(reduce_in_place(copy, options.reduceOp));
    return transfer.start(options.asyncOp);
  }
  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    Transfer transfer;
    Tensors own = transfer.send(inputs);
    std::vector<Tensors> gathered{transfer.receive(outputs.at(0))};
    return transfer.add(gloo_->allgather(gathered, own, options)).start(options.asyncOp);
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    Transfer transfer;
    for (size_t i = 0; i < inputs.size(); i++) {
      Tensor own = transfer.send(inputs[i]).view(-1), gathered = transfer.receive(outputs[i]).view(-1);
      transfer.add(gloo_->_allgather_base(gathered, own, options));
    }
    return transfer.start(options.asyncOp);
  }
  WorkPointer _allgather_base(Tensor& output, Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  // Every rank reduces the whole input, and keeps its own part.
  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    Transfer transfer;
    for (size_t i = 0; i < inputs.size(); i++) {
      const Tensor whole = transfer.send(inputs[i]);
      transfer.receive(outputs[i], whole.view({getSize(), outputs[i].numel()}).select(0, getRank()));
      transfer.add(reduce_in_place(whole, options.reduceOp));
    }
    return transfer.start(options.asyncOp);
  }
  WorkPointer _reduce_scatter_base(Tensor& output, Tensor& input, const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPointer alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_splits,
                            std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override {
    Transfer transfer;
    Tensor sent = transfer.send(input), received = transfer.receive(output);
    transfer.add(gloo_->alltoall_base(received, sent, output_splits, input_splits, options));
    return transfer.start(options.asyncOp);
  }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    Transfer transfer;
    Tensors copies = transfer.send(tensors);
    return transfer.add(gloo_->send(copies, peer, tag)).start(/*is_async=*/true);
  }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    Transfer transfer;
    Tensors copies = transfer.receive(tensors);
    return transfer.add(gloo_->recv(copies, peer, tag)).start(/*is_async=*/true);
  }

  // This is the one collective that blocks the host.
  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    WorkPointer work = Transfer().add(gloo_->barrier(options)).start(/*is_async=*/true);
    synchronize(std::nullopt);
    return options.asyncOp ? work : nullptr;
  }

 private:
  // Gloo has no average in some releases, so the ranks divide first and then add.
  WorkPointer reduce_in_place(const Tensor& copy, const c10d::ReduceOp& op) {
    const bool averages = op == c10d::ReduceOp::AVG;
    Tensors operands{averages ? copy.div_(getSize()) : copy};
    c10d::AllreduceOptions options;
    if (!averages) options.reduceOp = op;
    return gloo_->allreduce(operands, options);
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace simulated
