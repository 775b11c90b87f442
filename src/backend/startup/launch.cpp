#include "shoal/backend/launch.hpp"

#include <charconv>
#include <initializer_list>
#include <limits>
#include <stdexcept>
#include <string_view>

#include "backend/startup/surroundings.hpp"
#include "comm/os/process.hpp"

namespace shoal {
namespace {

using Names = std::initializer_list<const char*>;

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  /// The first of `names` that is set and not empty, or null.
  const char* first(Names names) const {
    for (const char* name : names) {
      if (!text(name).empty()) return name;
    }
    return nullptr;
  }

  std::string text(const char* name) const {
    if (name == nullptr) return "";
    return environment_ ? environment_(name).value_or("") : comm::environment_value(name);
  }

  int number(const char* name, int lowest, int highest = std::numeric_limits<int>::max()) const {
    const std::string value = text(name);
    if (value.empty()) {
      throw std::invalid_argument(std::string(name) + " is not set, but the launcher's other variables are.");
    }
    int result = 0;
    const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), result);
    if (error != std::errc() || end != value.data() + value.size() || result < lowest || result > highest) {
      throw std::invalid_argument(std::string(name) + " is \"" + value + "\", but must be a whole number from " +
                                  std::to_string(lowest) + " to " + std::to_string(highest) + ".");
    }
    return result;
  }

 private:
  const Environment& environment_;
};

/// The names that one launcher gives its variables.
struct Dialect {
  const char* launcher;
  const char* rank;
  const char* size;  ///< Null if the launcher has to be asked.
  const char* local_rank;
  const char* local_size;
};

/// `srun --pty bash` gives the shell the variables of task 0, and the other tasks end at once. Steps and jobs that are
/// started from that shell inherit SLURM_PTY_PORT, so it proves nothing by itself.
bool is_in_slurm_shell(const Variables& variables) {
  if (!variables.first({"SLURM_PTY_PORT"}) || variables.text("SLURM_PROCID") != "0") return false;
  if (const char* task = variables.first({"SLURM_TASK_PID"})) {
    if (const std::optional<bool> typed = backend::was_typed_under(variables.number(task, 0))) return *typed;
  }
  // The task is out of sight, as under tmux. A shell is usually its job's first step, or salloc's interactive one.
  const std::string step = variables.text("SLURM_STEP_ID");
  return step.empty() || step == "0" || step == "4294967290";
}

std::optional<Dialect> find_mpirun_or_srun(const Variables& variables) {
  if (variables.first({"OMPI_COMM_WORLD_RANK"})) {
    return Dialect{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                   "OMPI_COMM_WORLD_LOCAL_SIZE"};
  }
  // srun's own PMI sets PMI_RANK too, but not MPI_LOCALRANKID.
  if (variables.first({"PMI_RANK"}) && (variables.first({"MPI_LOCALRANKID"}) || !variables.first({"SLURM_PROCID"}))) {
    return Dialect{"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
  }
  if (variables.first({"PMI_PORT"}) && variables.first({"PMI_ID"})) {
    return Dialect{"mpirun", "PMI_ID", variables.first({"WORLD_SIZE", "PMI_SIZE"}), "MPI_LOCALRANKID",
                   "MPI_LOCALNRANKS"};
  }
  if (!variables.first({"SLURM_PROCID"}) || is_in_slurm_shell(variables)) return std::nullopt;
  // A batch script is one process, although it sees SLURM_PROCID and the whole job's SLURM_NTASKS.
  if (!variables.first({"SLURM_STEP_NUM_TASKS"}) && variables.first({"SLURM_TASK_PID"})) return std::nullopt;
  const char* size = variables.first({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "WORLD_SIZE"});
  return Dialect{"slurm", "SLURM_PROCID", size ? size : "SLURM_NTASKS", "SLURM_LOCALID", nullptr};
}

// Inner launchers come first: torchrun and mpirun are often started under Slurm, whose variables they pass on.
// WORLD_SIZE alone is no sign of torchrun, since many job scripts export it and leave the rank to their launcher.
std::optional<Dialect> find_dialect(const Variables& variables) {
  std::optional<Dialect> dialect;
  if (!variables.first({"RANK"})) dialect = find_mpirun_or_srun(variables);
  if (dialect || !variables.first({"RANK", "WORLD_SIZE"})) return dialect;
  return Dialect{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
}

int find_size(const Variables& variables, const Dialect& dialect) {
  if (!dialect.size) return backend::ask_pmi_for_size(variables.text("PMI_PORT"), variables.number(dialect.rank, 0));
  const int size = variables.number(dialect.size, 1);
  if (variables.first({"WORLD_SIZE"}) && variables.number("WORLD_SIZE", 1) != size) {
    throw std::invalid_argument("WORLD_SIZE is " + variables.text("WORLD_SIZE") + ", but " + dialect.size + " is " +
                                std::to_string(size) + ". Unset WORLD_SIZE, or set RANK as well.");
  }
  return size;
}

/// The first host of a list such as "rack[2-3]-n[07-09,12],spare".
std::string first_slurm_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool skipping = false;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      skipping = false;
    } else if (letter == ',' && !in_brackets) {
      break;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      skipping = true;
    } else if (!skipping) {
      host += letter;
    }
  }
  return host;
}

std::string find_store_host(const Variables& variables, const Dialect& dialect, int size) {
  const bool slurm = std::string_view(dialect.launcher) == "slurm";
  const bool is_one_machine = slurm ? variables.text("SLURM_STEP_NUM_NODES") == "1"
                                    : variables.text(dialect.local_size) == std::to_string(size);
  // Job scripts export the first node's name however many nodes there are. Beside RANK, it is the launcher's own word.
  const bool is_launchers = std::string_view(dialect.launcher) == "torchrun";
  if (variables.first({"MASTER_ADDR"}) && (is_launchers || !is_one_machine)) return variables.text("MASTER_ADDR");
  if (is_one_machine) return "127.0.0.1";
  // mpirun's step holds its daemons, which leave out the node of rank 0.
  const char* nodes = slurm ? variables.first({"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"})
                            : variables.first({"SLURM_JOB_NODELIST"});
  if (nodes) return first_slurm_host(variables.text(nodes));
  throw std::invalid_argument("MASTER_ADDR is not set. Set it, on all ranks, to an address of rank 0's machine.");
}

/// Without MASTER_PORT the port follows from the job's identity, so that jobs on one machine seldom collide.
std::uint16_t find_store_port(const Variables& variables) {
  if (variables.first({"MASTER_PORT"})) return static_cast<std::uint16_t>(variables.number("MASTER_PORT", 1, 65535));
  std::string job = variables.text(variables.first({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}));
  if (job.empty() && variables.first({"MPI_LOCALRANKID"})) job = backend::hydra_control_port();
  if (job.empty() && variables.first({"SLURM_JOB_ID"}))
    job = variables.text("SLURM_JOB_ID") + "." + variables.text("SLURM_STEP_ID");
  if (job.empty()) return 29500;
  std::uint32_t hash = 0;
  for (const char letter : job) hash = hash * 31 + static_cast<unsigned char>(letter);
  return static_cast<std::uint16_t>(20000 + hash % 9000);  // Below the ports that Linux hands to clients.
}

}  // namespace

Launch read_launch(const Environment& environment) {
  const Variables variables(environment);
  const std::optional<Dialect> dialect = find_dialect(variables);
  Launch launch;
  if (!dialect) return launch;
  launch.launcher = dialect->launcher;
  launch.size = find_size(variables, *dialect);
  launch.rank = variables.number(dialect->rank, 0, launch.size - 1);
  if (variables.first({dialect->local_rank})) launch.local_rank = variables.number(dialect->local_rank, 0);
  if (launch.size == 1) return launch;
  launch.store_host = find_store_host(variables, *dialect, launch.size);
  launch.store_port = find_store_port(variables);
  launch.launcher_serves_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  if (const char* restarts = variables.first({"TORCHELASTIC_RESTART_COUNT"})) {
    launch.attempt = variables.number(restarts, 0);
  }
  return launch;
}

}  // namespace shoal
