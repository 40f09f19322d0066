// The steps of a partition, or of a control-flow body, in the order in which they run.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/frame.h"
#include "engine/step.h"

namespace ortcore::cpu {

// A body shares its slot numbering with the enclosing lists, so it reads their values in place.
class StepList {
 public:
  struct Entry {
    std::unique_ptr<Step> step;
    Wiring wiring;
    std::vector<int> captures;  // What the step's bodies read from outside themselves.
    int id;                     // For the profiler.
    std::string label;          // For errors, such as "Add node 'residual'".
  };

  // Finds the last use of each slot.
  StepList(std::vector<Entry> entries, std::vector<int> inputs, std::vector<int> outputs);

  const std::vector<int>& inputs() const { return inputs_; }
  const std::vector<int>& outputs() const { return outputs_; }
  // The slots that it reads but does not fill, weights included.
  const std::vector<int>& captures() const { return captures_; }

  // Fill the inputs, call `run`, take the outputs, and then call `release_outputs`.
  void run(Frame& frame) const;
  void release_outputs(Frame& frame) const;

 private:
  std::vector<Entry> entries_;
  std::vector<int> inputs_, outputs_, captures_;
  std::vector<int> unread_inputs_, own_outputs_;
};

}  // namespace ortcore::cpu
