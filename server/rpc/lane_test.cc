#include "server/rpc/lane.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <list>

namespace shardkeep::server {
namespace {

class Sharing : public testing::Test {
 protected:
  struct Waiter final : Lane::Occupant {
    explicit Waiter(std::string party) : party(std::move(party)) {}
    void Admit() override { admitted = true; }
    void EvictIfIdleFor(absl::Duration) override {}
    void BeatIfDue(absl::Time) override {}

    std::string party;
    bool admitted = false;
  };

  void Enter(Lane& lane, const std::string& party, int count) {
    for (int i = 0; i < count; ++i) lane.Enter(waiters_.emplace_back(party), party);
  }
  // Ends the call that came first of those being served, and returns its party.
  std::string EndOne(Lane& lane) {
    const auto oldest = std::ranges::find(waiters_, true, &Waiter::admitted);
    std::string party = oldest->party;
    lane.Leave(*oldest);
    waiters_.erase(oldest);
    return party;
  }
  int64_t Served(const std::string& party) const {
    return std::ranges::count_if(
        waiters_, [&](const Waiter& it) { return it.admitted && it.party == party; });
  }

  std::list<Waiter> waiters_;
};

TEST_F(Sharing, ANewJobStartsAtOnceBesideOneThatWantsEveryPlace) {
  Lane lane(0, 32);
  Enter(lane, "large", 1000);
  EXPECT_EQ(Served("large"), 28);
  Enter(lane, "small", 1);
  EXPECT_EQ(Served("small"), 1);
}

TEST_F(Sharing, BusyJobsComeToHaveEqualShares) {
  Lane lane(0, 32);
  Enter(lane, "first", 1000);
  Enter(lane, "second", 100);
  for (int i = 0; i < 14; ++i) EndOne(lane);
  EXPECT_EQ(Served("first"), 14);
  EXPECT_EQ(Served("second"), 14);
}

TEST_F(Sharing, JobsTakeTurnsAtASinglePlace) {
  Lane lane(0, 1);
  Enter(lane, "a", 4);
  Enter(lane, "b", 2);
  Enter(lane, "c", 1);
  std::string order;
  while (!waiters_.empty()) order += EndOne(lane);
  EXPECT_EQ(order, "abcabaa");
}

TEST_F(Sharing, TheLimitHoldsHoweverManyJobsThereAre) {
  Lane lane(0, 8);
  for (int job = 0; job < 20; ++job) Enter(lane, std::to_string(job), 2);
  for (; waiters_.size() > 8; EndOne(lane)) {
    EXPECT_THAT(std::ranges::count(waiters_, true, &Waiter::admitted), testing::AnyOf(7, 8));
  }
}

}  // namespace
}  // namespace shardkeep::server
