// A counter on three replicas, which goes on counting when its leader is stopped. In production
// each replica is a process on its own machine; here they share one.
//
//     c++ -std=c++17 counter.cpp $(pkg-config --cflags --libs tidelog) -o counter
//     ./counter data 127.0.0.1:7001 127.0.0.1:7002 127.0.0.1:7003

#include <array>
#include <iostream>
#include <thread>
#include <tidelog.hpp>

struct Counter : tidelog::StateMachine {
  long long count = 0;

  std::string apply(tidelog::EntryView entry) override {
    if (entry.value() == "increment") count++;
    return std::to_string(count);
  }
  std::string save() const override { return std::to_string(count); }
  void restore(std::string_view state) override { count = std::stoll(std::string(state)); }
};

static void run(const std::string &dir, const std::array<std::string, 3> &addresses) {
  auto peers = "1=" + addresses[0] + ",2=" + addresses[1] + ",3=" + addresses[2];
  std::array<Counter, 3> counters;
  std::vector<tidelog::Node> nodes;
  for (std::size_t i = 0; i < 3; i++) {
    auto id = std::to_string(i + 1);
    tidelog::Config config(dir + "/" + id);
    nodes.emplace_back(config.set("id", id).set("listen", addresses[i]).set("peers", peers), counters[i]);
  }

  // Any replica takes a proposal, and answers with its own result.
  for (auto &node : nodes) std::cout << "count " << node.propose("increment") << '\n';

  std::optional<std::uint64_t> leader;
  while (!(leader = nodes[0].leader())) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  nodes[*leader - 1].shutdown();
  std::cout << "stopped the leader, node " << *leader << '\n';

  auto writer = *leader % 3, other = (*leader + 1) % 3;
  std::cout << "count " << nodes[writer].propose("increment") << '\n';
  nodes[other].catch_up();
  std::cout << "the other replica has " << nodes[other].inspect([&] { return counters[other].count; }) << '\n';
}

int main(int argc, char **argv) {
  if (argc != 5) {
    std::cerr << "usage: counter DIR HOST:PORT HOST:PORT HOST:PORT\n";
    return 2;
  }
  try {
    run(argv[1], {argv[2], argv[3], argv[4]});
  } catch (const tidelog::Error &error) {
    std::cerr << "counter: " << error.what() << '\n';
    return error.status();
  }
}
