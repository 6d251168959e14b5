// How bytes, errors and descriptors get from one end to the other.
#include <unistd.h>

#include "shardkeep/v1/data.pb.h"
#include "tests/support/boxes.h"
#include "transport/convert.h"
#include "transport/frame.h"
#include "transport/same_host.h"

namespace shardkeep {
namespace {

TEST(Frame, IsOrdinaryProtobufHoweverItIsSliced) {
  ForSeeds(100, [](Random& random) {
    const std::string payload = RandomBytes(random, random.Between(0, 300));
    v1::WriteRequest sent;
    sent.add_pieces()->set_digest(RandomBytes(random, random.Between(0, 200)));
    const Outbound encoded = Encode(sent, {AsBytes(payload)});
    const std::string wire = encoded.head + encoded.PayloadTag() + payload;
    v1::WriteRequest plain;
    ASSERT_TRUE(plain.ParseFromString(wire));
    EXPECT_EQ(plain.payload(), payload);

    Inbound frame;
    for (Bytes left = AsBytes(wire); !left.empty();
         left = left.subspan(frame.slices.back().size())) {
      frame.slices.push_back(left.first(random.Between(0, std::ssize(left))));
    }
    v1::WriteRequest received;
    PayloadReader reader = Must(Decode(frame, &received));
    std::string copied(reader.remaining(), '\0');
    ASSERT_OK(reader.CopyTo(AsMutableBytes(copied)));
    EXPECT_EQ(copied, payload);
    EXPECT_EQ(received.SerializeAsString(), sent.SerializeAsString());
  });
}

TEST(Status, KeepsItsDetailsAndFitsInATrailer) {
  const absl::Status status = Error({Reason::kBadTiling, {"w"}, {1, 5}}, "a gap");
  EXPECT_EQ(FromWire(ToWire(status)), status);
  const WireStatus wire =
      ToWire(Error({Reason::kDamaged, {std::string(4000, 'k')}}, "{}", std::string(100'000, '%')));
  EXPECT_LT(3 * wire.message.size() + 4 * wire.details.size() / 3, 8000);
}

class SameHost : public testing::Test {
 protected:
  SameHost() { mailbox_.Describe(&address_); }

  const Mailbox mailbox_;
  v1::Mailbox address_;
};

TEST_F(SameHost, AWindowIsSharedBetweenItsTwoEnds) {
  const std::optional<Window> offered = Window::Offer(address_, 4096);
  const std::optional<Window> accepted = Window::Accept(mailbox_, 4096);
  ASSERT_TRUE(offered && accepted);
  accepted->bytes()[7] = std::byte{42};
  EXPECT_EQ(offered->bytes()[7], std::byte{42});
}

TEST_F(SameHost, NothingIsPostedToAnotherUserOrHost) {
  v1::Mailbox other = address_;
  other.set_user_id(geteuid() + 1);
  EXPECT_FALSE(Post(other, STDERR_FILENO));
  other = address_;
  other.set_name("sixteen bytes...");
  EXPECT_FALSE(Post(other, STDERR_FILENO));
  EXPECT_FALSE(mailbox_.Collect().is_open());
}

TEST_F(SameHost, ADescriptorWithoutTheSecretIsPassedOver) {
  v1::Mailbox guessed = address_;
  guessed.set_secret("sixteen bytes...");
  ASSERT_TRUE(Window::Offer(guessed, 8192));
  ASSERT_TRUE(Window::Offer(address_, 4096));
  EXPECT_TRUE(Window::Accept(mailbox_, 4096));
}

}  // namespace
}  // namespace shardkeep
